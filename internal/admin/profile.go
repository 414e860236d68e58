package admin

import (
	"cmp"
	"fmt"
	"net/http"
	"runtime/pprof"
	"strconv"
	"time"
)

const defaultProfileSeconds, maxProfileSeconds = 30, 300

// profile stands in for net/http/pprof, whose import alone would add handlers to a
// host's default mux, and which serves the command line, where a token may be.
func profile(w http.ResponseWriter, r *http.Request) {
	name := r.PathValue("name")
	w.Header().Set("X-Content-Type-Options", "nosniff")
	switch found := pprof.Lookup(name); {
	case found != nil:
		debug, _ := strconv.Atoi(r.URL.Query().Get("debug")) // 0 is the binary form
		_ = found.WriteTo(w, debug)                          // the client has gone
	case name == "profile":
		profileCPU(w, r)
	case name == "":
		fmt.Fprintln(w, "profile")
		for _, p := range pprof.Profiles() {
			fmt.Fprintln(w, p.Name())
		}
	default:
		http.NotFound(w, r)
	}
}

func profileCPU(w http.ResponseWriter, r *http.Request) {
	seconds, err := strconv.Atoi(cmp.Or(r.URL.Query().Get("seconds"), strconv.Itoa(defaultProfileSeconds)))
	if err != nil || seconds < 1 || seconds > maxProfileSeconds {
		http.Error(w, fmt.Sprintf("seconds must be from 1 to %d", maxProfileSeconds), http.StatusBadRequest)
		return
	}
	if err := pprof.StartCPUProfile(w); err != nil {
		http.Error(w, err.Error(), http.StatusConflict)
		return
	}
	defer pprof.StopCPUProfile()
	select {
	case <-time.After(time.Duration(seconds) * time.Second):
	case <-r.Context().Done():
	}
}
