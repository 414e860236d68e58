// Package version tells which release of metarelay a program was built from.
package version

import (
	"runtime/debug"
)

const module = "github.com/metarelay/metarelay"

// stamp is set by the Makefile.
var stamp string

// Get returns the version that the build has stamped: a tag, or one made
// from the commit. In another project's host it is that of the dependency.
func Get() string {
	if stamp != "" {
		return stamp
	}
	if info, ok := debug.ReadBuildInfo(); ok {
		for _, m := range append([]*debug.Module{&info.Main}, info.Deps...) {
			if m.Path == module && m.Version != "" {
				return m.Version
			}
		}
	}
	return "(devel)"
}
