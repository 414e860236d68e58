package kubeadm

import (
	"context"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/base64"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/metarelay/metarelay/edge/internal/datadir"
	"github.com/metarelay/metarelay/edge/internal/identity"
	"github.com/metarelay/metarelay/edge/internal/nodeca"
	"github.com/metarelay/metarelay/edge/internal/seal"
)

const (
	settingsFile = "/etc/metarelay/edge.yaml"
	usual        = "node-name: shop\nlink-local-address: 169.254.20.51"
)

// machine has an edge that gives every request one answer.
type machine struct {
	Node
	t        *testing.T
	commands []string
	stopped  []int
	// lacking is how many more times the edge says that it is not prepared.
	lacking atomic.Int32
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func newMachine(t *testing.T, settings string, code int) *machine {
	m := &machine{t: t}
	m.Node = Node{Root: t.TempDir(), Out: io.Discard, Stop: func(pid int) error {
		m.stopped = append(m.stopped, pid)
		return nil
	}, Systemctl: func(_ context.Context, args ...string) (string, error) {
		m.commands = append(m.commands, strings.Join(args, " "))
		return "ExecStart=/usr/bin/kubelet $" + arguments, nil
	}}
	m.write(settingsFile, settings)
	dir, err := datadir.Open(t.TempDir(), seal.Key{})
	must(t, err)
	t.Cleanup(dir.Close)
	ca, err := nodeca.Load(dir, "shop")
	must(t, err)
	pair, err := ca.Serving(netip.MustParseAddr("169.254.20.51")).For("", netip.Addr{})
	must(t, err)
	edge := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == nodeca.PreparedPath && m.lacking.Add(-1) >= 0 {
			w.WriteHeader(http.StatusServiceUnavailable)
			return
		}
		w.WriteHeader(code)
		_, _ = io.WriteString(w, `{"message":"the cloud lacks a right"}`)
	}))
	edge.TLS = &tls.Config{Certificates: []tls.Certificate{*pair}}
	edge.StartTLS()
	t.Cleanup(edge.Close)
	must(t, ca.WriteKubeconfig(m.path("/var/lib/metarelay/kubelet.conf"), edge.URL))
	return m
}

func (m *machine) write(name, text string) {
	must(m.t, os.MkdirAll(filepath.Dir(m.path(name)), 0o700))
	must(m.t, os.WriteFile(m.path(name), []byte(text), 0o600))
}

func (m *machine) read(name string) string {
	text, _ := os.ReadFile(m.path(name)) // none is empty
	return string(text)
}

func (m *machine) giveCertificate(node string, expires time.Time) {
	key, keyPEM, err := identity.NewKey()
	must(m.t, err)
	template := &x509.Certificate{Subject: pkix.Name{CommonName: "system:node:" + node}, NotAfter: expires}
	der, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	must(m.t, err)
	m.write(CertificateFile, string(identity.CertificatePEM(der))+string(keyPEM))
}

func TestAttachCanBeRepeatedAndUndone(t *testing.T) {
	m := newMachine(t, usual, http.StatusOK)
	for pid, process := range map[string][2]string{"7": {"kube-proxy\n", "/kubepods/x"}, "8": {"kube-proxy\n", "/system.slice"}, "9": {"till\n", "/kubepods/y"}} {
		m.write("/proc/"+pid+"/comm", process[0])
		m.write("/proc/"+pid+"/cgroup", process[1])
	}
	for range 2 {
		must(t, m.Attach(t.Context(), settingsFile, "/usr/local/bin/metarelay-edge"))
	}
	if got := m.read(settingsFile); got != usual+"\nkubelet-kubeconfig: /var/lib/metarelay/kubelet.conf\n" {
		t.Errorf("the settings are %q", got)
	}
	if got := m.read(dropInFile); !strings.Contains(got, arguments+"=--kubeconfig=/var/lib/metarelay/kubelet.conf\"") {
		t.Errorf("the drop-in is %q", got)
	}
	m.commands = nil
	must(t, m.Detach(t.Context()))
	if m.read(dropInFile) != "" || !slices.Equal(m.commands, []string{"daemon-reload", "restart kubelet"}) || !slices.Equal(m.stopped, []int{7, 7, 7}) {
		t.Errorf("it ran %q and stopped %v", m.commands, m.stopped)
	}
}

func TestAttachEndsOnlyWhenTheNodeIsPrepared(t *testing.T) {
	m := newMachine(t, usual, http.StatusOK)
	m.lacking.Store(2)
	must(t, m.Attach(t.Context(), settingsFile, "/usr/local/bin/metarelay-edge"))
	if m.lacking.Load() >= 0 {
		t.Error("it has ended before the edge was prepared")
	}
}

func TestAttachTakesSettingsThatPrintConfigHasMade(t *testing.T) {
	m := newMachine(t, "kubelet-kubeconfig: \"\"\n"+usual, http.StatusOK)
	must(t, m.Attach(t.Context(), settingsFile, "/usr/local/bin/metarelay-edge"))
	if got := m.read(settingsFile); got != usual+"\nkubelet-kubeconfig: /var/lib/metarelay/kubelet.conf\n" {
		t.Errorf("the settings are %q", got)
	}
}

func TestAPIServerIsWithinReachOnlyWithACertificateAndWhileItAnswers(t *testing.T) {
	m := newMachine(t, usual, http.StatusOK)
	apiserver := httptest.NewTLSServer(http.NotFoundHandler())
	defer apiserver.Close()
	m.write(ownKubeconfig, fmt.Sprintf("clusters: [{cluster: {server: %q, certificate-authority-data: %s}}]\nusers: [{user: {client-certificate: %s}}]",
		apiserver.URL, base64.StdEncoding.EncodeToString(identity.CertificatePEM(apiserver.Certificate().Raw)), CertificateFile))
	if err := m.CheckAPIServer(t.Context()); err == nil || !strings.Contains(err.Error(), CertificateFile) {
		t.Errorf("without a certificate it gives %v", err)
	}
	m.giveCertificate("shop", time.Now().Add(time.Hour))
	must(t, m.CheckAPIServer(t.Context()))
	apiserver.Close()
	if err := m.CheckAPIServer(t.Context()); err == nil || !strings.Contains(err.Error(), apiserver.URL) {
		t.Errorf("without the apiserver it gives %v", err)
	}
}

func TestAttachLeavesTheKubeletAloneAndNamesTheCause(t *testing.T) {
	for want, m := range map[string]*machine{
		"link-local-address":      newMachine(t, "node-name: shop", http.StatusOK),
		"is not valid":            newMachine(t, "a: [", http.StatusOK),
		"yourself":                newMachine(t, "{link-local-address: 169.254.20.51}", http.StatusOK),
		"the cloud lacks a right": newMachine(t, usual, http.StatusForbidden),
		"the Node's name":         newMachine(t, usual, http.StatusOK),
	} {
		if want == "the Node's name" {
			m.giveCertificate("other", time.Now().Add(time.Hour))
		}
		err := m.Attach(t.Context(), settingsFile, "/usr/local/bin/metarelay-edge")
		if err == nil || !strings.Contains(err.Error(), want) || m.read(dropInFile) != "" || slices.Contains(m.commands, "restart kubelet") {
			t.Errorf("for %q it gives %v, and ran %q", want, err, m.commands)
		}
	}
}

func TestOnlyAnExpiredCertificateIsSetAside(t *testing.T) {
	for lasts, stays := range map[time.Duration]bool{time.Hour: true, -time.Hour: false} {
		m := newMachine(t, usual, http.StatusOK)
		must(t, m.Prepare())
		m.giveCertificate("shop", time.Now().Add(lasts))
		must(t, m.Prepare())
		if (m.read(CertificateFile) != "") != stays || (m.read(CertificateFile+".expired") != "") == stays {
			t.Errorf("one that lasts %v stays: %v", lasts, !stays)
		}
	}
}
