package admin

import (
	"cmp"
	"fmt"
	"io"
	"net/http"
	"net/netip"
	"strconv"
	"strings"

	"k8s.io/klog/v2"

	"github.com/metarelay/metarelay/internal/serve"
)

const maxLevel = 10

func showLevel(w http.ResponseWriter, _ *http.Request) {
	level := klog.Level(0)
	for level < maxLevel && klog.V(level+1).Enabled() {
		level++
	}
	w.Header().Set("Content-Type", "text/plain; charset=utf-8")
	fmt.Fprintln(w, int(level))
}

// setLevel takes the level from the parameter v, or else from the body.
func setLevel(w http.ResponseWriter, r *http.Request) {
	if peer, _ := netip.ParseAddrPort(r.RemoteAddr); !peer.Addr().IsLoopback() || serve.FromWebPage(r) {
		http.Error(w, "the log level can be changed from loopback only", http.StatusForbidden)
		return
	}
	body, _ := io.ReadAll(io.LimitReader(r.Body, 64)) // what is cut off is no level
	text := strings.TrimSpace(cmp.Or(r.URL.Query().Get("v"), string(body)))
	var level klog.Level
	if number, err := strconv.ParseUint(text, 10, 8); err != nil || number > maxLevel || level.Set(text) != nil {
		http.Error(w, fmt.Sprintf("expected a level from 0 to %d, as the body or as ?v=", maxLevel), http.StatusBadRequest)
		return
	}
	klog.InfoS("The log level was changed", "level", int(level))
	showLevel(w, r)
}
