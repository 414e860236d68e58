package kubeadm

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"path/filepath"
	"regexp"
	"slices"

	"github.com/google/renameio/v2"
	"sigs.k8s.io/yaml"

	"github.com/metarelay/metarelay/internal/command"
)

type settings struct {
	Kubeconfig string `json:"kubelet-kubeconfig"`
	LinkLocal  string `json:"link-local-address"`
	DataDir    string `json:"data-dir"`
}

// switchOn gives the edge --kubelet-kubeconfig unless it has that, and returns its value.
func (n Node) switchOn(ctx context.Context, file string) (string, error) {
	text, err := command.ReadSmallFile(n.path(file))
	if err != nil {
		return "", fmt.Errorf("the edge's settings, which --config names: %w", err)
	}
	var present settings
	switch err := yaml.Unmarshal(text, &present); {
	case err != nil:
		return "", fmt.Errorf("%s is not valid: see `metarelay-edge --config %[1]s --print-config`", file)
	case present.LinkLocal == "":
		return "", fmt.Errorf("%s needs a line such as `link-local-address: 169.254.20.51`, at which pods will reach the edge", file)
	}
	kubeconfig := cmp.Or(present.Kubeconfig, filepath.Join(cmp.Or(present.DataDir, "/var/lib/metarelay"), "kubelet.conf"))
	if present.Kubeconfig == "" {
		if err := n.addSetting(file, text, kubeconfig); err != nil {
			return "", err
		}
	}
	// The running edge may be older than its settings.
	n.say("Restarting the edge")
	_, err = n.Systemctl(ctx, "restart", "metarelay-edge")
	return kubeconfig, err
}

// unsetLine is how --print-config has the setting.
var unsetLine = regexp.MustCompile(`(?m)^kubelet-kubeconfig: ""\r?\n`)

func (n Node) addSetting(file string, text []byte, kubeconfig string) error {
	line := "kubelet-kubeconfig: " + kubeconfig
	text = unsetLine.ReplaceAll(text, nil)
	if !bytes.HasSuffix(text, []byte("\n")) {
		text = append(text, '\n')
	}
	text = slices.Concat(text, []byte(line+"\n"))
	// Not every form of YAML can be added to.
	var added settings
	var members map[string]json.RawMessage
	if yaml.Unmarshal(text, &added) != nil || added.Kubeconfig != kubeconfig || yaml.UnmarshalStrict(text, &members) != nil {
		return fmt.Errorf("set `%s` in %s yourself, and run this again", line, file)
	}
	target, err := filepath.EvalSymlinks(n.path(file))
	if err != nil {
		return err
	}
	return renameio.WriteFile(target, text, 0o600)
}
