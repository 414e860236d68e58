package diagnose

import (
	"bytes"
	"context"
	"crypto/x509"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	certutil "k8s.io/client-go/util/cert"

	"github.com/metarelay/metarelay/cloud/internal/authority"
	"github.com/metarelay/metarelay/cloud/internal/cluster"
	"github.com/metarelay/metarelay/cloud/internal/nodestatus"
)

// KubeEdge has these names built in, or in its chart.
const (
	kubeEdgeNamespace   = "kubeedge"
	kubeEdgeCASecret    = "casecret"
	kubeEdgeCAKey       = "cadata"
	cloudCoreDeployment = "cloudcore"
)

// named lists, since the chart grants no get on what is relayed.
func named(name string) metav1.ListOptions {
	return metav1.ListOptions{FieldSelector: "metadata.name=" + name}
}

func (i *installation) tryJoinCAs(ctx context.Context, running []nodestatus.Replica) {
	const remedy = "Put the CA that signs the nodes' certificates into --join-ca-file, which is the chart's relay.joinCA."
	trusted, source := i.joinCAs(ctx)
	expired := slices.DeleteFunc(slices.Clone(trusted), func(ca *x509.Certificate) bool { return time.Now().Before(ca.NotAfter) })
	takesNone := func(r nodestatus.Replica) bool { return r.Settings != nil && r.Settings.JoinCAFile == "" }
	theirs := i.kubeEdgeCA(ctx)
	switch {
	case len(trusted) > 0 && slices.ContainsFunc(running, takesNone):
		i.Fail("join", "a replica was started without --join-ca-file, and so admits no node by its certificate", restartRemedy)
	case theirs != nil && !slices.ContainsFunc(trusted, func(ca *x509.Certificate) bool { return bytes.Equal(ca.Raw, theirs) }):
		i.Warn("join", "KubeEdge's CA is not trusted for joins, so each of its nodes needs a token", remedy)
	case len(trusted) == 0:
		i.Pass("join", "nodes join with tokens")
	case len(expired) == len(trusted):
		i.Fail("join", fmt.Sprintf("the CA %q has expired", expired[0].Subject), remedy)
	case len(expired) > 0:
		i.Warn("join", fmt.Sprintf("the CA %q has expired, so only the others admit nodes", expired[0].Subject), "Take it out of "+source+", and add its successor if that is not there.")
	default:
		i.Pass("join", "nodes join with tokens, or with certificates from a CA in "+source)
	}
}

// joinCAs are those of the settings, or else those that the chart has put into the cluster.
func (i *installation) joinCAs(ctx context.Context) (all []*x509.Certificate, source string) {
	if i.config.JoinCAFile != "" {
		all, _ = authority.ReadJoinCAs(i.config.JoinCAFile) // Validate has read it
		return all, i.config.JoinCAFile
	}
	for _, namespace := range []string{kubeEdgeNamespace, i.config.SystemNamespace} {
		if settings, _ := i.chartSettings(ctx, namespace); settings != nil { // without the right, there are none to see
			all, _ = certutil.ParseCertsPEM([]byte(settings.Data["join-ca.crt"])) // there may be none
			return all, "the ConfigMap " + namespace + "/" + settings.Name
		}
	}
	return nil, ""
}

// chartSettings returns nil if a namespace has no ConfigMap of the chart's.
func (i *installation) chartSettings(ctx context.Context, namespace string) (*corev1.ConfigMap, error) {
	ctx, cancel := context.WithTimeout(ctx, cluster.Timeout)
	defer cancel()
	list, err := i.kube.Typed.CoreV1().ConfigMaps(namespace).List(ctx, named("metarelay-cloud"))
	if err != nil || len(list.Items) == 0 {
		return nil, err
	}
	return &list.Items[0], nil
}

// kubeEdgeCA returns DER, or nil if there is none that the cloud may read.
func (i *installation) kubeEdgeCA(ctx context.Context) []byte {
	ctx, cancel := context.WithTimeout(ctx, cluster.Timeout)
	defer cancel()
	list, err := i.kube.Typed.CoreV1().Secrets(kubeEdgeNamespace).List(ctx, named(kubeEdgeCASecret))
	if err != nil || len(list.Items) == 0 {
		return nil
	}
	return list.Items[0].Data[kubeEdgeCAKey]
}

// tryCloudCore looks at what the chart and the patch of deploy/kubeedge must both have done.
func (i *installation) tryCloudCore(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, cluster.Timeout)
	defer cancel()
	deployments, err := i.kube.Typed.AppsV1().Deployments(kubeEdgeNamespace).List(ctx, named(cloudCoreDeployment))
	if err != nil || len(deployments.Items) == 0 {
		return
	}
	settings, err := i.chartSettings(ctx, kubeEdgeNamespace)
	if err != nil {
		return
	}
	deployment, configured := deployments.Items[0], settings != nil
	mounted := slices.ContainsFunc(deployment.Spec.Template.Spec.Volumes, func(v corev1.Volume) bool { return v.Name == "metarelay" })
	switch {
	case configured && mounted && deployment.Status.ReadyReplicas == 0:
		i.Fail("cloudcore", "no pod of it is ready", "See its log, which has the cause if the relay has ended it.")
	case configured && mounted:
		i.Pass("cloudcore", "its Deployment mounts the relay's settings, and has the image "+deployment.Spec.Template.Spec.Containers[0].Image)
	case configured:
		i.Fail("cloudcore", "its Deployment does not mount the relay's settings, so the relay in it is off", "Apply deploy/kubeedge/relay-on.yaml to it, as docs/kubeedge.md says.")
	case mounted:
		i.Fail("cloudcore", "its Deployment mounts the ConfigMap metarelay-cloud, which does not exist", "Install the chart as the release metarelay, with kubeedge.enabled=true.")
	default:
		i.Pass("cloudcore", "runs without the relay")
	}
}
