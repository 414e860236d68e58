package sim

import (
	"context"
	"fmt"

	"k8s.io/client-go/rest"

	"github.com/metarelay/metarelay/cloud"
)

// replica is one metarelay-cloud, through all its restarts.
type replica struct {
	config cloud.Config
	door   *door
	life   *life
	relay  *cloud.Relay
}

func newReplica(c *cluster, number int, p plan) *replica {
	r := &replica{config: cloud.DefaultConfig(), door: c.newDoor()}
	r.config.Listen, r.config.AdminListen = fmt.Sprintf("127.0.2.%d:10010", number+1), ""
	r.config.InformerIdleTime = p.InformerIdleTime
	// The model has no signer.
	r.config.Controllers = []string{"*", "-serving-certificates"}
	return r
}

func (r *replica) start(ctx context.Context) {
	r.life = newLife(r.door.cluster.network, r.config.Listen, nil)
	r.config.RESTConfig = &rest.Config{
		Host: "http://" + r.door.address, BearerToken: "cloud", Dial: r.life.host.Dial, ContentConfig: rest.ContentConfig{ContentType: "application/json"},
	}
	var err error
	r.relay, err = cloud.Register(ctx, r.config)
	must(err)
}

// drain is the answer to SIGTERM.
func (r *replica) drain(ctx context.Context) {
	r.relay.Drain(ctx)
	r.life.stop()
	must(r.relay.Wait())
	r.life.host.Kill()
}
