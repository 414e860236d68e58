package edge

import "github.com/metarelay/metarelay/edge/internal/serving"

func (n *node) loadCertificates() (*serving.Certificates, error) {
	return serving.Load(n.dir, n.NodeName, n.served...)
}
