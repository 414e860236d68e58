// Package diagnose is `metarelay-cloud check`. All that it changes in the cluster is one certificate request, which it removes.
package diagnose

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"time"

	authenticationv1 "k8s.io/api/authentication/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"

	"github.com/metarelay/metarelay/cloud"
	"github.com/metarelay/metarelay/cloud/internal/authority"
	"github.com/metarelay/metarelay/cloud/internal/cluster"
	"github.com/metarelay/metarelay/cloud/internal/controllers"
	"github.com/metarelay/metarelay/cloud/internal/reach"
	"github.com/metarelay/metarelay/cloud/internal/rights"
	"github.com/metarelay/metarelay/internal/checklist"
)

// installation is a cloud's settings, and the cluster as that cloud would call it.
type installation struct {
	*checklist.List
	config      cloud.Config
	limits      reach.Limits
	controllers *controllers.Registry
	kube        *cluster.Cluster
}

// Options are the flags of the check itself.
type Options struct {
	// Addresses are those that nodes dial, if they are known.
	Addresses []string
	// Wait is how long a first replica may take to start.
	Wait time.Duration
}

// Run tries a cloud's settings.
func Run(ctx context.Context, list *checklist.List, config cloud.Config, access cluster.Options, options Options) {
	ctx = cluster.Quiet(ctx)
	i := &installation{List: list, config: config}
	if !i.trySettings() || !i.tryAPIServer(ctx, access) || !i.tryIdentity(ctx) {
		return
	}
	i.tryRights(ctx)
	running := i.tryReplicas(ctx, options.Wait)
	if ca := i.tryCA(ctx); ca != nil {
		i.tryAddresses(ctx, ca.Pin(), options.Addresses)
	}
	i.trySigner(ctx)
	i.tryJoinCAs(ctx, running)
	i.tryCloudCore(ctx)
}

func (i *installation) trySettings() bool {
	if err := i.config.Validate(); err != nil {
		i.Fail("settings", err.Error(), "Correct the flags, or the file that --config names.")
		return false
	}
	// Validate has parsed both.
	i.limits, _ = reach.Parse(i.config.Namespaces, i.config.Resources, i.config.RelayAggregatedGroups)
	i.controllers, _ = controllers.New(controllers.Own(), i.config.Controllers)
	i.Pass("settings", "valid")
	return true
}

func (i *installation) tryAPIServer(ctx context.Context, access cluster.Options) bool {
	var header http.Header
	kube, err := access.Connect()
	if err == nil {
		header, err = askVersion(ctx, kube.Config)
	}
	if refusal, refused := errors.AsType[*cluster.AccountError](err); refused && errors.As(refusal, new(*apierrors.StatusError)) {
		i.Fail("identity", refusal.Error(), "Check that the chart has made that account, and that the kubeconfig's user may create its tokens.")
		return false
	}
	if err != nil {
		i.Fail("apiserver", err.Error(), "Pass a --kubeconfig that works with kubectl from this machine.")
		return false
	}
	i.kube = kube
	i.Pass("apiserver", "answers at "+kube.Config.Host)
	i.CompareClock("the apiserver", header)
	return true
}

// askVersion returns the header of any answer.
func askVersion(ctx context.Context, config *rest.Config) (http.Header, error) {
	ctx, cancel := context.WithTimeout(ctx, cluster.Timeout)
	defer cancel()
	client, clientErr := rest.HTTPClientFor(config)
	base, _, baseErr := rest.DefaultServerUrlFor(config)
	if err := errors.Join(clientErr, baseErr); err != nil {
		return nil, err
	}
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, base.JoinPath("version").String(), nil)
	if err != nil {
		return nil, err
	}
	response, err := client.Do(request)
	if err != nil {
		return nil, err
	}
	return response.Header, response.Body.Close()
}

func (i *installation) tryIdentity(ctx context.Context) bool {
	ctx, cancel := context.WithTimeout(ctx, cluster.Timeout)
	defer cancel()
	review, err := i.kube.Typed.AuthenticationV1().SelfSubjectReviews().Create(ctx, &authenticationv1.SelfSubjectReview{}, metav1.CreateOptions{})
	if err != nil {
		i.Fail("identity", "the apiserver does not take the credential: "+err.Error(), "Renew the credential in the kubeconfig.")
		return false
	}
	i.Pass("identity", review.Status.UserInfo.Username+"; if the relay runs as another, pass its --service-account")
	return true
}

func (i *installation) tryRights(ctx context.Context) {
	const remedy = "Grant that. The chart does, for the same values as these settings."
	needs := rights.Settings{SystemNamespace: i.config.SystemNamespace, ServingSigner: i.config.ServingSigner, Limits: i.limits, Controllers: i.controllers}.Needs()
	unmet, err := rights.Unmet(ctx, i.kube, needs)
	switch {
	case err != nil:
		i.Fail("rights", err.Error(), "Mend the apiserver or its authorizers, and check again.")
	case len(unmet) == 0:
		i.Pass("rights", "all that these settings need")
	}
	for _, need := range unmet {
		if need.Essential {
			i.Fail("rights", need.String(), remedy)
		} else {
			i.Warn("rights", need.String(), remedy)
		}
	}
}

// tryCA returns nil if there is none.
func (i *installation) tryCA(ctx context.Context) *authority.Authority {
	ca, err := authority.Open(ctx, i.kube, authority.Options{Namespace: i.config.SystemNamespace, Existing: true})
	switch {
	case err != nil:
		i.Fail("ca", err.Error(), "Start the relay, which makes the Secret metarelay-ca, or restore that from a backup.")
		return nil
	case time.Now().After(ca.Expires()):
		i.Fail("ca", "it expired on "+ca.Expires().Format(time.DateOnly), "Replace it as docs/security.md says.")
	default:
		i.Pass("ca", fmt.Sprintf("valid until %s, with the pin %s", ca.Expires().Format(time.DateOnly), ca.Pin()))
	}
	return ca
}
