package metaserver

import (
	"net/http"

	"github.com/metarelay/metarelay/edge/internal/discovery"
	"github.com/metarelay/metarelay/edge/internal/selfreview"
	"github.com/metarelay/metarelay/edge/internal/source"
)

// maxDefinition is how much of a CRD is read to learn what it will do to discovery.
const maxDefinition = 4 << 20

// write answers a request with any method but GET.
func (c *call) write() error {
	if kind, found := selfreview.KindAt(c.r.URL.Path); found && c.r.Method == http.MethodPost && !c.impersonates() {
		return c.selfReview(kind)
	}
	if handle := c.kubeletWrite(); handle != nil {
		body, err := c.peekBody(maxBody)
		if err != nil {
			return err
		}
		return handle(body)
	}
	if c.changesDiscovery() {
		return c.forwardReadable(c.ctx(), c.relayDefinition)
	}
	return c.forward(nil)
}

func (c *call) changesDiscovery() bool {
	reads := c.r.Method == http.MethodHead || c.r.Method == http.MethodOptions
	return !reads && discovery.Follows(c.groupResource()) && !c.r.URL.Query().Has("dryRun")
}

// relayDefinition does not hold the answer back. It is the next read of discovery that waits.
func (c *call) relayDefinition(response *source.Response) {
	if response.Status/100 == 2 {
		answer, release, _ := c.readAhead(response, maxDefinition) // without it, any change is expected
		defer release()
		write := discovery.Write{Resource: c.groupResource(), Name: c.info.Name, Deletes: c.r.Method == http.MethodDelete, Answer: answer}
		c.Discovery.Expect(write.Change())
	}
	c.relay(response)
}
