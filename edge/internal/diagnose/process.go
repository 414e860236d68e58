package diagnose

import (
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/prometheus/procfs"
)

// program is a running process of another program's.
type program struct {
	args []string
	// dir is its working directory, or empty if that may not be read.
	dir string
	// environment is nil if it may not be read.
	environment []string
}

// findProgram returns nil if none of that name runs. One in another network, as in a nested cluster, is not this node's.
func (n *node) findProgram(name string) *program {
	system, err := procfs.NewFS(n.path("proc"))
	if err != nil {
		return nil
	}
	processes, _ := system.AllProcs() // then none is found
	own := n.networkOf("self")
	for _, process := range processes {
		// Any may end meanwhile, or be another user's.
		if command, _ := process.Comm(); command != name {
			continue
		}
		if network := n.networkOf(strconv.Itoa(process.PID)); network != "" && network != own {
			continue
		}
		args, _ := process.CmdLine()
		environment, _ := process.Environ()
		dir, _ := process.Cwd()
		return &program{args, dir, environment}
	}
	return nil
}

func (n *node) networkOf(process string) string {
	network, _ := os.Readlink(n.path("proc/" + process + "/ns/net")) // empty if it may not be read
	return network
}

// flag returns the last value of a flag, or "". The program may be nil.
func (p *program) flag(name string) (value string) {
	if p == nil {
		return ""
	}
	for i, arg := range p.args {
		if rest, joined := strings.CutPrefix(arg, name+"="); joined {
			value = rest
		} else if arg == name && i+1 < len(p.args) {
			value = p.args[i+1]
		}
	}
	return value
}

// file is flag, for one that names a file.
func (p *program) file(name string) string {
	path := p.flag(name)
	if path == "" || filepath.IsAbs(path) {
		return path
	}
	return filepath.Join(p.dir, path)
}

func (p *program) variable(name string) string {
	for _, entry := range p.environment {
		if value, found := strings.CutPrefix(entry, name+"="); found {
			return value
		}
	}
	return ""
}
