// Command cloudcore is a beehive host in the manner of KubeEdge's CloudCore. It has
// modules of its own, adds the relay with one call, and gives that a controller.
// examples/edgecore is its other half.
package main

import (
	"context"
	"flag"
	"log"
	"os/signal"
	"syscall"

	"github.com/kubeedge/beehive/pkg/core"
	beehive "github.com/kubeedge/beehive/pkg/core/context"

	"github.com/metarelay/metarelay/cloud"
)

func main() {
	config := cloud.DefaultConfig()
	flag.StringVar(&config.Kubeconfig, "kubeconfig", "", "kubeconfig file")
	flag.StringVar(&config.Listen, "listen", config.Listen, "address that nodes connect to")
	flag.StringVar(&config.AdminListen, "admin-listen", config.AdminListen, "address of health checks and metrics")
	flag.StringVar(&config.SystemNamespace, "system-namespace", config.SystemNamespace, "namespace of the relay's state")
	flag.Parse()

	config.HostControllers = []cloud.Controller{newGreeter()}
	core.Register(neighbour("cloudhub"))
	relay, err := cloud.Register(context.Background(), config)
	if err != nil {
		log.Fatal(err)
	}
	core.Register(neighbour("dynamiccontroller"))
	core.StartModules()

	// Signals are the host's. Draining is optional: Cancel alone stops the relay.
	signalled, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM, syscall.SIGINT)
	context.AfterFunc(signalled, func() {
		stop()
		relay.Drain(context.Background())
		beehive.Cancel()
	})
	if err := relay.Wait(); err != nil {
		log.Fatal(err)
	}
}
