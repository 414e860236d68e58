package diagnose

import (
	"context"
	"crypto/tls"
	"errors"
	"net"

	"github.com/metarelay/metarelay/cloud/internal/cluster"
	"github.com/metarelay/metarelay/internal/endpoint"
)

const addressRemedy = "Check that the relay runs, and that DNS, the firewall and any load balancer lead to its --listen and pass TCP through."

var errOtherServer = errors.New("a server answers whose CA is not this cloud's")

func (i *installation) tryAddresses(ctx context.Context, pin string, addresses []string) {
	if len(addresses) == 0 {
		i.tryListen(ctx, pin)
	}
	for _, text := range addresses {
		address, err := endpoint.Parse(text)
		if err == nil {
			err = handshake(ctx, address, pin)
		}
		if err != nil {
			i.Fail("address", text+": "+err.Error(), addressRemedy)
			continue
		}
		i.Pass("address", "this cloud answers at "+address)
	}
}

// tryListen only warns of silence, since the relay may run on another machine.
func (i *installation) tryListen(ctx context.Context, pin string) {
	address := endpoint.OnThisMachine(i.config.Listen)
	switch err := handshake(ctx, address, pin); {
	case errors.Is(err, errOtherServer):
		i.Fail("address", address+": "+err.Error(), "Pass the running relay's --system-namespace, or free the port.")
	case err != nil:
		i.Warn("address", "no relay answers on this machine: "+err.Error(), "If it runs elsewhere, pass the address that nodes dial as --address.")
	default:
		i.Pass("address", "this cloud answers at "+address+"; --address tries the one that nodes dial")
	}
}

func handshake(ctx context.Context, address, pin string) error {
	ctx, cancel := context.WithTimeout(ctx, cluster.Timeout)
	defer cancel()
	conn, err := (&tls.Dialer{NetDialer: &net.Dialer{}, Config: endpoint.TLSConfig(pin)}).DialContext(ctx, "tcp", address)
	if errors.Is(err, endpoint.ErrOtherCloud) {
		return errOtherServer
	}
	if err != nil {
		return err
	}
	return conn.Close()
}
