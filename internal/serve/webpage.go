package serve

import (
	"net"
	"net/http"
	"net/url"
	"strings"
)

// FromWebPage says whether a browser may have sent a request for a page from elsewhere.
// It cannot do so without an Origin or, if the page's name was rebound, that name as the Host.
func FromWebPage(r *http.Request) bool {
	host := (&url.URL{Host: r.Host}).Hostname()
	return r.Header.Get("Origin") != "" || net.ParseIP(host) == nil && !strings.EqualFold(host, "localhost")
}
