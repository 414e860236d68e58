// Command edgecore is a beehive host for the relay's node side. It counts aloud to
// the controller of examples/cloudcore, and prints the answers.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"os/signal"
	"syscall"
	"time"

	"github.com/kubeedge/beehive/pkg/core"
	beehive "github.com/kubeedge/beehive/pkg/core/context"

	"github.com/metarelay/metarelay/edge"
)

func main() {
	config := edge.DefaultConfig()
	address := flag.String("cloud", "127.0.0.1", "address of the cloud")
	every := flag.Duration("every", time.Second, "pause between two messages")
	flag.StringVar(&config.NodeName, "node-name", "", "this node's name")
	flag.StringVar(&config.Token, "token", "", "join token")
	flag.StringVar(&config.DataDir, "data-dir", config.DataDir, "directory of the node's identity and database")
	flag.StringVar(&config.Listen, "listen", config.Listen, "HTTPS address of the Kubernetes API")
	flag.StringVar(&config.InsecureListen, "insecure-listen", "", "loopback address of a plain HTTP API")
	flag.StringVar(&config.AdminListen, "admin-listen", config.AdminListen, "address of health checks and metrics")
	flag.Parse()

	config.Cloud = []string{*address}
	config.Modules = []edge.Module{{Name: "display", Handle: func(_ context.Context, _ *edge.Relay, content []byte) {
		log.Printf("display: %q", content)
	}}}
	relay, err := edge.Register(config)
	if err != nil {
		log.Fatal(err)
	}
	core.StartModules()
	go count(beehive.GetContext(), relay, *every)

	signalled, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM, syscall.SIGINT)
	context.AfterFunc(signalled, func() {
		stop()
		beehive.Cancel()
	})
	if err := relay.Wait(); err != nil {
		log.Fatal(err)
	}
}

func count(ctx context.Context, relay *edge.Relay, every time.Duration) {
	for n := 1; ctx.Err() == nil; time.Sleep(every) {
		err := relay.Send(ctx, "greeter", fmt.Append(nil, n))
		if err != nil {
			log.Printf("message %d: %v", n, err)
		}
		// After any other error the message may have arrived, so it is not repeated.
		if !errors.Is(err, edge.ErrNotConnected) {
			n++
		}
	}
}
