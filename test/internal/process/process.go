// Package process runs the servers of tests and the demo, on loopback, and leaves none behind.
package process

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"sync/atomic"
	"syscall"
	"time"
)

const stopTimeout = 20 * time.Second

// Process is a server that can be started again and again. Its output goes to one log.
type Process struct {
	Path string
	Args []string
	Env  []string
	// Dir is the working directory, if not this program's.
	Dir string
	Log string
	// Ready returns nil once the server answers.
	Ready func(context.Context) error
	// Spawn takes the place of the command's Start, to start it in another namespace.
	Spawn func(*exec.Cmd) error

	cmd  *exec.Cmd
	done chan struct{}
}

// Start starts the server and waits until it is ready.
func (p *Process) Start(ctx context.Context) error {
	if err := p.Launch(); err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, 2*time.Minute)
	defer cancel()
	for {
		err := p.Ready(ctx)
		if err == nil {
			return nil
		}
		select {
		case <-time.After(10 * time.Millisecond):
			continue
		case <-p.done:
			err = errors.New(p.cmd.ProcessState.String())
		case <-ctx.Done():
			p.Kill()
		}
		return fmt.Errorf("%s did not become ready: %w\n%s", filepath.Base(p.Path), err, p.Tail(20))
	}
}

// Launch starts the server without waiting.
func (p *Process) Launch() error {
	log, err := os.OpenFile(p.Log, os.O_CREATE|os.O_WRONLY|os.O_APPEND, 0o600)
	if err != nil {
		return err
	}
	defer log.Close()
	cmd := exec.CommandContext(context.Background(), p.Path, p.Args...)
	cmd.Dir = p.Dir
	cmd.Stdout, cmd.Stderr, cmd.Env, cmd.SysProcAttr = log, log, append(os.Environ(), p.Env...), attributes()
	spawn := p.Spawn
	if spawn == nil {
		spawn = (*exec.Cmd).Start
	}
	if err := spawn(cmd); err != nil {
		return err
	}
	done := make(chan struct{})
	p.cmd, p.done = cmd, done
	go func() {
		_ = cmd.Wait() // ProcessState tells
		close(done)
	}()
	return nil
}

// PID returns the process's ID.
func (p *Process) PID() int { return p.cmd.Process.Pid }

// Running says whether the process has been started and has not ended.
func (p *Process) Running() bool {
	select {
	case <-p.done:
		return false
	default:
		return p.cmd != nil
	}
}

// Signal signals the process if it runs.
func (p *Process) Signal(signal syscall.Signal) {
	if p.Running() {
		_ = p.cmd.Process.Signal(signal) // it may have just ended
	}
}

// Kill is kill -9, and waits for the end.
func (p *Process) Kill() {
	if p.Running() {
		p.Signal(syscall.SIGKILL)
		<-p.done
	}
}

// Stop sends SIGTERM, and returns an error unless the process then exits with 0.
func (p *Process) Stop() error {
	p.Signal(syscall.SIGTERM)
	if code := p.Wait(stopTimeout); code != 0 {
		return fmt.Errorf("%s ended with %s\n%s", filepath.Base(p.Path), p.cmd.ProcessState, p.Tail(40))
	}
	return nil
}

// Wait returns the exit code. After the timeout it kills the process, which gives -1.
func (p *Process) Wait(timeout time.Duration) int {
	select {
	case <-p.done:
	case <-time.After(timeout):
		p.Kill()
	}
	return p.cmd.ProcessState.ExitCode()
}

// Output returns all that the process has written, in all its runs.
func (p *Process) Output() string {
	text, _ := os.ReadFile(p.Log) // no log is no output
	return string(text)
}

// Tail returns the last lines of the output.
func (p *Process) Tail(lines int) string {
	all := bytes.SplitAfter([]byte(p.Output()), []byte("\n"))
	return string(bytes.Join(all[max(len(all)-lines-1, 0):], nil))
}

// Ports come from below the kernel's ephemeral range, so that no outgoing
// connection takes one while its server is down.
const firstPort, portCount = 12000, 20000

var nextPort = func() *atomic.Int64 {
	var n atomic.Int64
	n.Store(rand.Int64N(portCount))
	return &n
}()

// FreeAddress returns a loopback address that nothing listens on.
func FreeAddress() string {
	for {
		address := fmt.Sprintf("127.0.0.1:%d", firstPort+nextPort.Add(1)%portCount)
		if l, err := (&net.ListenConfig{}).Listen(context.Background(), "tcp", address); err == nil && l.Close() == nil {
			return address
		}
	}
}
