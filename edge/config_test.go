package edge

import (
	"strings"
	"testing"
)

func TestEveryMistakeInTheSettingsIsNamed(t *testing.T) {
	c := DefaultConfig()
	c.Token, c.TokenFile, c.ResyncPeriod, c.LinkLocalAddress, c.Views = "a", "b", 0, "10.0.0.1", []string{"pods", "/api/v1/pods?label=a", "/api/v1/pods?labelSelector=!"}
	c.CloudCAPin = "pin"
	_, err := c.check()
	for _, want := range []string{"--cloud is", "--node-name is", "exclude each other", "need --join-cert-file", "--resync-period", "--link-local-address", "expected an API path", `parameter "label"`, "labelSelector=!"} {
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%v does not say %q", err, want)
		}
	}
}
