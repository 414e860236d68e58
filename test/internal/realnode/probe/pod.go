package probe

import (
	"context"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"os"
	"os/signal"
	"path/filepath"
	"sync"
	"syscall"
	"time"
)

const (
	// CallPeriod is the time between the calls of a Service.
	CallPeriod = 200 * time.Millisecond
	// CallTimeout is shorter than a resolver's wait, so that a lost question is a failure.
	CallTimeout = 4 * time.Second
	// lingering is how long a pod serves after SIGTERM, while kube-proxy learns that it is going.
	lingering = 5 * time.Second
)

type pod struct {
	name    string
	account account
	records *os.File
	ready   sync.Once
}

// Main runs the program. The variables POD_NAME, POD_UID and POD_IP must be set.
func Main() error {
	service := flag.String("call", "", "a URL to call five times a second, each time with a new lookup and connection")
	path := flag.String("read", "", "a path of the API to read once a second, each time with a new connection")
	flag.Parse()
	p := &pod{name: os.Getenv("POD_NAME")}
	if p.has(DeadSuffix) {
		return errors.New("told to stay dead")
	}
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM)
	defer stop()
	if err := p.start(ctx); err != nil {
		return err
	}
	if *service != "" {
		go p.repeat(ctx, CallPeriod, func(ctx context.Context) (string, error) { return callService(ctx, *service) })
	}
	if *path != "" {
		go p.repeat(ctx, time.Second, func(ctx context.Context) (string, error) { return "", p.read(ctx, *path) })
	}
	for !p.has(DeadSuffix) {
		select {
		case <-ctx.Done():
			p.record(Record{Kind: Stopping, Time: time.Now()})
			time.Sleep(lingering)
			return nil
		case <-time.After(time.Second):
		}
	}
	return errors.New("told to die")
}

func (p *pod) has(suffix string) bool {
	_, err := os.Stat(filepath.Join(Dir, p.name+suffix))
	return err == nil
}

func (p *pod) start(ctx context.Context) (err error) {
	if p.account, err = loadAccount(); err != nil {
		return err
	}
	if p.records, err = os.OpenFile(filepath.Join(Dir, p.name+".jsonl"), os.O_CREATE|os.O_WRONLY|os.O_APPEND, 0o600); err != nil {
		return err
	}
	volumes, err := readVolumes()
	if err != nil {
		return err
	}
	listener, err := (&net.ListenConfig{}).Listen(ctx, "tcp", ":"+Port)
	if err != nil {
		return err
	}
	p.record(Record{Kind: Started, Time: time.Now(), UID: os.Getenv("POD_UID"), IP: os.Getenv("POD_IP"), APIAddress: p.account.address, Volumes: volumes})
	go func() { log.Fatal(http.Serve(listener, p.routes())) }()
	return nil
}

func readVolumes() (map[string]string, error) {
	files, err := filepath.Glob("/volumes/*/value")
	volumes := map[string]string{}
	for _, file := range files {
		content, readErr := os.ReadFile(file)
		volumes[filepath.Base(filepath.Dir(file))] = string(content)
		err = errors.Join(err, readErr)
	}
	return volumes, err
}

// record makes one write, so that lines do not mix.
func (p *pod) record(r Record) {
	if err := json.NewEncoder(p.records).Encode(r); err != nil {
		log.Fatal(err)
	}
}

func (p *pod) routes() http.Handler {
	mux := http.NewServeMux()
	mux.HandleFunc("GET /{$}", func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, p.name) })
	mux.HandleFunc("GET /ready", func(w http.ResponseWriter, _ *http.Request) {
		if p.has(UnreadySuffix) {
			http.Error(w, "told to be unready", http.StatusServiceUnavailable)
			return
		}
		p.ready.Do(func() { p.record(Record{Kind: Ready, Time: time.Now()}) })
	})
	mux.HandleFunc("GET /lookup/{name}", func(w http.ResponseWriter, r *http.Request) {
		addresses, err := net.DefaultResolver.LookupHost(r.Context(), r.PathValue("name"))
		if err != nil {
			http.Error(w, err.Error(), http.StatusBadGateway)
			return
		}
		_ = json.NewEncoder(w).Encode(addresses) // the test has gone
	})
	mux.HandleFunc("POST /api", func(w http.ResponseWriter, r *http.Request) {
		var request Request
		if err := json.NewDecoder(r.Body).Decode(&request); err != nil {
			http.Error(w, err.Error(), http.StatusBadRequest)
			return
		}
		ctx, cancel := context.WithTimeout(r.Context(), 5*CallTimeout)
		defer cancel()
		_ = json.NewEncoder(w).Encode(p.account.call(ctx, request)) // the test has gone
	})
	return mux
}

// repeat begins a call in each period, whether or not the last one has ended.
func (p *pod) repeat(ctx context.Context, period time.Duration, call func(context.Context) (string, error)) {
	for ticks := time.Tick(period); ctx.Err() == nil; <-ticks {
		go func() {
			ctx, cancel := context.WithTimeout(context.Background(), CallTimeout)
			defer cancel()
			outcome := Record{Kind: Called, Time: time.Now()}
			answer, err := call(ctx)
			outcome.Answer, outcome.Ended = answer, time.Now()
			if err != nil {
				outcome.Failure = err.Error()
			}
			p.record(outcome)
		}()
	}
}

func callService(ctx context.Context, url string) (string, error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return "", err
	}
	// A resolver of its own, since calls of one resolver share a lookup.
	dialer := net.Dialer{Resolver: &net.Resolver{}}
	response, err := (&http.Transport{DialContext: dialer.DialContext, DisableKeepAlives: true}).RoundTrip(request)
	if err != nil {
		return "", err
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	if response.StatusCode != http.StatusOK {
		return "", fmt.Errorf("%s: %s", response.Status, body)
	}
	return string(body), err
}

func (p *pod) read(ctx context.Context, path string) error {
	if response := p.account.call(ctx, Request{Method: http.MethodGet, Path: path}); response.Code != http.StatusOK {
		return fmt.Errorf("%d %.300s", response.Code, response.Body)
	}
	return nil
}
