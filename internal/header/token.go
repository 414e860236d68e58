package header

import (
	"encoding/base64"
	"errors"
	"net/http"
	"slices"
	"strings"
	"unicode/utf8"
)

// Protocols names the header with a WebSocket's subprotocols.
const Protocols = "Sec-Websocket-Protocol"

// tokenProtocol begins the subprotocol that carries a token, for clients that cannot set headers.
const tokenProtocol = "base64url.bearer.authorization.k8s.io." //nolint:gosec // a prefix, and no credential

// Token returns a request's bearer token, or "" if it has none. The error has no part of it.
func Token(h http.Header) (string, error) {
	if token := bearerToken(h.Get("Authorization")); token != "" || !IsWebSocket(h) {
		return token, nil
	}
	offered := List(h, Protocols)
	at := slices.IndexFunc(offered, hasToken)
	if at < 0 {
		return "", nil
	}
	token, err := base64.RawURLEncoding.DecodeString(strings.TrimPrefix(offered[at], tokenProtocol))
	switch {
	case slices.ContainsFunc(offered[at+1:], hasToken):
		return "", errors.New("more than one subprotocol has a token")
	case err != nil || !utf8.Valid(token):
		return "", errors.New("the token in the subprotocol is not text in base64url without padding")
	case len(token) > 0 && len(offered) == 1:
		return "", errors.New("a subprotocol with a token needs another beside it, for the server to choose")
	}
	return string(token), nil
}

func bearerToken(authorization string) string {
	parts := strings.SplitN(strings.TrimSpace(authorization), " ", 3)
	if len(parts) < 2 || !strings.EqualFold(parts[0], "bearer") {
		return ""
	}
	return parts[1]
}

func hasToken(protocol string) bool { return strings.HasPrefix(protocol, tokenProtocol) }

// DropTokenProtocols removes the subprotocols that carry a token, so that none is passed on or echoed.
func DropTokenProtocols(h http.Header) {
	offered := List(h, Protocols)
	if !slices.ContainsFunc(offered, hasToken) {
		return
	}
	h.Del(Protocols)
	if others := slices.DeleteFunc(offered, hasToken); len(others) > 0 {
		h.Set(Protocols, strings.Join(others, ","))
	}
}
