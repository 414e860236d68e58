//go:build linux

package realnode

import (
	"encoding/json"
	"log"
	"os"
	"syscall"
)

// self is the test's program, which is also the first process of the sandbox and of each node.
const self = "/proc/self/exe"

// role is what the program is told when it is started again.
type role interface{ cgroups | bootPlan }

// send returns the environment variable that gives a role.
func send[R role](variable string, r R) string {
	text, err := json.Marshal(r)
	if err != nil {
		panic(err) // roles have only strings
	}
	return variable + "=" + string(text)
}

// receive says whether this process has a role. Only the first process of a namespace can, so that a stray variable mounts nothing on the host.
func receive[R role](variable string, r *R) bool {
	text := os.Getenv(variable)
	if text == "" || os.Getpid() != 1 {
		return false
	}
	if err := json.Unmarshal([]byte(text), r); err != nil {
		log.Fatalf("%s: %v", variable, err)
	}
	return true
}

// mountProc makes /proc show the processes of this namespace.
func mountProc() error {
	return os.NewSyscallError("mount /proc", syscall.Mount("proc", "/proc", "proc", 0, ""))
}
