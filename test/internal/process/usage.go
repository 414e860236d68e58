package process

import (
	"fmt"
	"os"
	"strconv"
	"strings"
	"time"
)

// ResidentMiB is the memory that the running process has now.
func (p *Process) ResidentMiB() float64 { return p.procValue("status", "VmRSS:") / 1024 }

// PeakMiB is the most memory that the running process has had.
func (p *Process) PeakMiB() float64 { return p.procValue("status", "VmHWM:") / 1024 }

// WrittenBytes is what the running process has sent to the disk.
func (p *Process) WrittenBytes() float64 { return p.procValue("io", "write_bytes:") }

// CPUDuring is the processor time that the process uses while something is done.
func (p *Process) CPUDuring(do func()) time.Duration {
	before := p.cpuTime()
	do()
	return p.cpuTime() - before
}

func (p *Process) cpuTime() (total time.Duration) {
	threads, _ := os.ReadDir(fmt.Sprintf("/proc/%d/task", p.PID())) // a process that has ended has none
	for _, thread := range threads {
		total += time.Duration(p.procValue("task/"+thread.Name()+"/schedstat", ""))
	}
	return total
}

// procValue reads the number after a label in one of the process's files under /proc. It is NaN if there is none.
func (p *Process) procValue(file, label string) float64 {
	text, _ := os.ReadFile(fmt.Sprintf("/proc/%d/%s", p.PID(), file))
	_, rest, _ := strings.Cut("\n"+string(text), "\n"+label)
	value, _ := strconv.ParseFloat(strings.Fields(rest + " NaN")[0], 64)
	return value
}
