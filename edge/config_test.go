package edge

import (
	"strings"
	"testing"
)

func TestCloudAddressIsTakenAsPeopleWriteIt(t *testing.T) {
	for text, want := range map[string]string{
		"cloud": "cloud:10010", " cloud:443 ": "cloud:443", "https://cloud/": "cloud:10010", "WSS://cloud:1": "cloud:1", "192.0.2.1": "192.0.2.1:10010", //nolint:gocritic // the spaces are what is tested
		"::1": "[::1]:10010", "[::1]": "[::1]:10010", "[2001:db8::1]:7": "[2001:db8::1]:7", "https://[::1]:7": "[::1]:7",
		"": "", "http://cloud": "", "cloud:0": "", "cloud:70000": "", "cloud:port": "", "cloud/path": "", "user@cloud": "",
	} {
		if got, err := cloudAddress(text); got != want || (err == nil) != (want != "") {
			t.Errorf("%q gives %q, %v; want %q", text, got, err, want)
		}
	}
}

func TestEveryMistakeInTheSettingsIsNamed(t *testing.T) {
	c := DefaultConfig()
	c.Token, c.TokenFile, c.ResyncPeriod, c.LinkLocalAddress, c.Views = "a", "b", 0, "10.0.0.1", []string{"pods", "/api/v1/pods?label=a", "/api/v1/pods?labelSelector=!"}
	_, err := c.check()
	for _, want := range []string{"--cloud is", "--node-name is", "exclude each other", "--resync-period", "--link-local-address", "expected an API path", `parameter "label"`, "labelSelector=!"} {
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%v does not say %q", err, want)
		}
	}
}
