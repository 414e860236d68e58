//go:build linux

package realnode

import (
	"embed"
	"io/fs"
	"strings"
	"text/template"
)

// templates has machine/, which is laid over each node's root, and manifests/.
//
//go:embed machine manifests
var templates embed.FS

// Render fills in a template.
func Render[V any](files fs.FS, name string, values V) (string, error) {
	t, err := template.ParseFS(files, name)
	if err != nil {
		return "", err
	}
	var text strings.Builder
	err = t.Execute(&text, values)
	return text.String(), err
}
