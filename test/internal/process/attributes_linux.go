package process

import "syscall"

// attributes keeps Ctrl-C from reaching the child before its turn, and kills it if its parent dies.
func attributes() *syscall.SysProcAttr {
	return &syscall.SysProcAttr{Setpgid: true, Pdeathsig: syscall.SIGKILL}
}
