//go:build !linux

package process

import "syscall"

// attributes keeps Ctrl-C from reaching the child before its turn.
func attributes() *syscall.SysProcAttr { return &syscall.SysProcAttr{Setpgid: true} }
