// Package header reads HTTP headers as the apiserver does, and knows which of them a proxy may pass on.
package header

import (
	"net/http"
	"slices"
	"strings"

	"golang.org/x/net/http/httpguts"
)

// hopByHop are about one connection, whether Connection names them or not.
var hopByHop = []string{
	"Connection", "Keep-Alive", "Proxy-Authenticate", "Proxy-Authorization", "Proxy-Connection", "Te", "Trailer", "Transfer-Encoding", "Upgrade",
}

// EndToEnd returns a copy, with canonical names, without the headers that are about one connection.
func EndToEnd(h http.Header) http.Header {
	kept := make(http.Header, len(h))
	for name, values := range h {
		name = http.CanonicalHeaderKey(name)
		kept[name] = append(kept[name], values...)
	}
	for _, name := range slices.Concat(hopByHop, List(kept, "Connection")) {
		kept.Del(name)
	}
	return kept
}

// ForApiserver returns the headers of a request that travel to the apiserver as they are. The caller's
// token travels apart from them, and no other word on who the caller is may travel at all.
func ForApiserver(h http.Header) http.Header {
	kept := EndToEnd(h)
	kept.Del("Content-Length")
	kept.Del("Host")
	// gRPC needs this one to reach its server.
	if httpguts.HeaderValuesContainsToken(h["Te"], "trailers") {
		kept.Set("Te", "trailers")
	}
	for name := range kept {
		if isFrontProxys(name) {
			delete(kept, name)
		}
	}
	kept["Authorization"] = slices.DeleteFunc(kept["Authorization"], func(value string) bool { return bearerToken(value) != "" })
	if len(kept["Authorization"]) == 0 {
		kept.Del("Authorization")
	}
	DropTokenProtocols(kept)
	return kept
}

// isFrontProxys is true for the headers in which a proxy that the apiserver trusts names a user. The apiserver removes them too.
func isFrontProxys(name string) bool {
	return name == "X-Remote-User" || name == "X-Remote-Uid" || name == "X-Remote-Group" || strings.HasPrefix(name, "X-Remote-Extra-")
}

// List returns the elements of a header that has commas between them.
func List(h http.Header, name string) (elements []string) {
	for _, value := range h.Values(name) {
		for element := range strings.SplitSeq(value, ",") {
			elements = append(elements, strings.TrimSpace(element))
		}
	}
	return elements
}

// Upgrade returns the protocol that a request asks to switch to, or "".
func Upgrade(h http.Header) string {
	if !httpguts.HeaderValuesContainsToken(h["Connection"], "upgrade") || !Tunnels(h.Get("Upgrade")) {
		return ""
	}
	return h.Get("Upgrade")
}

// Tunnels is false for h2c. That would be no tunnel through the apiserver, but
// a way to send it further requests unseen. A server is free to ignore it.
func Tunnels(protocol string) bool {
	return protocol != "" && !strings.Contains(strings.ToLower(protocol), "h2c")
}

// IsWebSocket says whether a request begins a WebSocket.
func IsWebSocket(h http.Header) bool { return strings.EqualFold(Upgrade(h), "websocket") }
