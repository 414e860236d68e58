package edge

import (
	"github.com/metarelay/metarelay/edge/internal/serving"
	"github.com/metarelay/metarelay/edge/internal/uplink"
)

func (n *node) loadCertificates(up *uplink.Uplink) (serving.Source, error) {
	if n.TLSCertFile != "" {
		return serving.LoadFiles(n.TLSCertFile, n.TLSPrivateKeyFile)
	}
	return serving.LoadSigned(n.dir, up, n.NodeName, n.served...)
}
