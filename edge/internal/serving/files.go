package serving

import (
	"context"
	"crypto/tls"
	"fmt"
	"sync/atomic"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/klog/v2"

	"github.com/metarelay/metarelay/internal/command"
)

// reloadEvery is a poll, which also follows the symbolic links of a mounted Secret.
const reloadEvery = 2 * time.Second

// Files is a certificate and key of the operator's.
type Files struct {
	certFile, keyFile string
	current           atomic.Pointer[tls.Certificate]
}

// LoadFiles fails unless the files hold a certificate and its key.
func LoadFiles(certFile, keyFile string) (*Files, error) {
	f := &Files{certFile: certFile, keyFile: keyFile}
	pair, err := f.read()
	f.current.Store(pair)
	return f, err
}

func (f *Files) read() (*tls.Certificate, error) {
	chain, err := command.ReadSmallFile(f.certFile)
	if err != nil {
		return nil, fmt.Errorf("--tls-cert-file: %w", err)
	}
	key, err := command.ReadSmallFile(f.keyFile)
	if err != nil {
		return nil, fmt.Errorf("--tls-private-key-file: %w", err)
	}
	pair, err := tls.X509KeyPair(chain, key)
	if err != nil {
		return nil, fmt.Errorf("--tls-cert-file and --tls-private-key-file must be a certificate and its unencrypted key, as PEM in UTF-8: %w", err)
	}
	return &pair, nil
}

// Get returns the last pair that the files held.
func (f *Files) Get(*tls.ClientHelloInfo) (*tls.Certificate, error) { return f.current.Load(), nil }

// Expires returns when that does.
func (f *Files) Expires() time.Time { return f.current.Load().Leaf.NotAfter }

// Run reloads the files until ctx ends.
func (f *Files) Run(ctx context.Context) error {
	var lastProblem string
	wait.UntilWithContext(ctx, func(context.Context) {
		pair, err := f.read()
		if err != nil {
			if err.Error() != lastProblem {
				klog.ErrorS(err, "Keeping the serving certificate that is in use")
			}
			lastProblem = err.Error()
			return
		}
		lastProblem = ""
		if before := f.current.Swap(pair); !before.Leaf.Equal(pair.Leaf) {
			klog.InfoS("Serving HTTPS with a new certificate", "file", f.certFile, "expires", pair.Leaf.NotAfter)
		}
	}, reloadEvery)
	return nil
}
