package sim

import (
	"context"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"encoding/base64"
	"encoding/hex"
	"encoding/json"
	"encoding/pem"
	"fmt"
	"net/http"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/metarelay/metarelay/pkg/protocol"
	"github.com/metarelay/metarelay/test/internal/api"
	"github.com/metarelay/metarelay/test/sim/internal/apiserver"
	"github.com/metarelay/metarelay/test/sim/internal/memnet"
)

// must is for the simulator's own set-up. The process has no other seed to go on with.
func must(err error) {
	if err != nil {
		panic(err)
	}
}

// client returns a client on the simulated network.
func client(network *memnet.Network, url, token string) api.Client {
	c := api.New(url, token)
	c.HTTP.Transport = &http.Transport{
		DialContext: network.NewHost().Dial, TLSClientConfig: &tls.Config{InsecureSkipVerify: true},
		ForceAttemptHTTP2: true, DisableCompression: true, MaxIdleConnsPerHost: 8,
	}
	return c
}

// door is one client's way to the apiserver, so that it can fail for that client alone.
type door struct {
	apiserver.Path
	cluster *cluster
	address string
	host    *memnet.Host
}

func (d *door) open() {
	d.host = d.cluster.network.NewHost()
	listener, err := d.host.Listen(context.Background(), "tcp", d.address)
	must(err)
	go func() { _ = http.Serve(listener, d.cluster.Handler(&d.Path)) }() // it ends with the process
}

// close ends the connections, and refuses new ones.
func (d *door) close() { d.host.Kill() }

// cluster is the model apiserver on the network.
type cluster struct {
	*apiserver.Server
	network *memnet.Network
	doors   []*door
	admin   api.Client
}

func newCluster(network *memnet.Network) *cluster {
	c := &cluster{Server: apiserver.New(), network: network}
	c.admin = client(network, "http://"+c.newDoor().address, "admin")
	return c
}

func (c *cluster) newDoor() *door {
	d := &door{cluster: c, address: fmt.Sprintf("127.0.1.%d:6443", len(c.doors)+1)}
	d.open()
	c.doors = append(c.doors, d)
	return d
}

// joinToken stores a token as `metarelay-cloud token create` does. A replica must have made the CA.
func (c *cluster) joinToken(ctx context.Context) string {
	const secrets = "/api/v1/namespaces/metarelay-system/secrets"
	text, err := base64.StdEncoding.DecodeString(c.admin.Get(ctx, secrets+"/metarelay-ca").Get(`data.tls\.crt`).Str)
	must(err)
	block, _ := pem.Decode(text)
	ca, err := x509.ParseCertificate(block.Bytes)
	must(err)
	token := protocol.JoinToken{CA: protocol.Pin(ca), ID: strings.Repeat("a", 12), Secret: strings.Repeat("b", 32)}
	sum := sha256.Sum256([]byte(token.Secret))
	secret, err := json.Marshal(corev1.Secret{
		ObjectMeta: metav1.ObjectMeta{Name: "metarelay-token-" + token.ID}, Type: "metarelay.io/join-token",
		Data: map[string][]byte{"sha256": hex.AppendEncode(nil, sum[:]), "expires": []byte(time.Now().AddDate(1, 0, 0).Format(time.RFC3339))},
	})
	must(err)
	must(c.admin.Do(ctx, http.MethodPost, secrets, string(secret)).Err())
	return token.Text()
}
