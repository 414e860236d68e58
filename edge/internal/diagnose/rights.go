package diagnose

import (
	"context"
	"net/http"
	"strconv"
	"strings"
)

// meshPort is where EdgeMesh calls, with no credential.
const meshPort = ":10550"

// meshResources are those that it cannot start without.
var meshResources = []string{"pods", "services", "endpoints", "namespaces"}

// tryRights names the views that the node cannot follow, and what EdgeMesh would be refused.
func (n *node) tryRights(ctx context.Context) {
	if n.cloudUnable != "" {
		n.Fail("rights", n.cloudUnable, "Grant that in the cluster. `metarelay-cloud check` names all that the cloud lacks.")
		return
	}
	if n.running == nil || !n.running.Link.Up {
		n.Skip("rights", "it takes a running edge with a link")
		return
	}
	before := len(n.Findings)
	for _, view := range n.running.Views {
		if view.Problem != "" {
			n.Warn("rights", view.Scope+": "+view.Problem, "Grant what this names, or correct the --view. `metarelay-cloud check` tries the cloud's own rights.")
		}
	}
	if n.config.InsecureListen != "" {
		n.tryPlain(ctx)
	}
	if len(n.Findings) == before {
		n.Pass("rights", "no view is held up; `metarelay-cloud check` tries the cloud's own")
	}
}

// tryPlain asks for a name that nothing has, so that no collection crosses the link. Every node may list Services.
func (n *node) tryPlain(ctx context.Context) {
	resources := []string{"services"}
	if strings.HasSuffix(n.config.InsecureListen, meshPort) {
		resources = meshResources
	}
	var refused []string
	for _, resource := range resources {
		code, err := n.getPlain(ctx, "/api/v1/"+resource+"?fieldSelector=metadata.name%3Dmetarelay-check")
		switch {
		case err != nil:
			n.Fail("rights", "--insecure-listen does not answer: "+err.Error(), "Restart the edge, so that it takes these settings.")
			return
		case code == http.StatusForbidden:
			refused = append(refused, resource)
		case code != http.StatusOK:
			n.Fail("rights", "--insecure-listen answers a list of "+resource+" with "+strconv.Itoa(code), "Run `metarelay-cloud check`.")
			return
		}
	}
	if refused != nil {
		n.Warn("rights", "on --insecure-listen, the node may not list "+strings.Join(refused, ", "), "If EdgeMesh runs here, apply deploy/kubeedge/edgemesh-rights.yaml.")
	}
}

// getPlain returns the status code.
func (n *node) getPlain(ctx context.Context, uri string) (int, error) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://"+n.config.InsecureListen+uri, nil)
	if err != nil {
		return 0, err
	}
	response, err := (&http.Transport{DisableKeepAlives: true}).RoundTrip(request)
	if err != nil {
		return 0, err
	}
	return response.StatusCode, response.Body.Close()
}
