// Package probe is the program of the tests' pods. It knows nothing of the relay. It serves HTTP, calls
// Services and the API, and records what happens on the node's disk, where a test can read it during an outage.
package probe

import (
	"bytes"
	"encoding/json"
	"os"
	"time"
)

const (
	// Dir is a directory of the node's that each pod mounts at the same path. It has a file of Records for each pod, NAME.jsonl.
	Dir = "/var/log/probe"
	// Port is where a pod serves.
	Port = "8080"
	// UnreadySuffix follows a pod's name, for a file in Dir that fails its readiness probe.
	UnreadySuffix = ".unready"
	// DeadSuffix follows a pod's name, for a file in Dir that makes it exit, at each start too.
	DeadSuffix = ".dead"
)

// Kind is what a Record is about.
type Kind string

// The kinds.
const (
	Started Kind = "started"
	// Ready is the first readiness probe that succeeded since the start.
	Ready Kind = "ready"
	// Stopping is SIGTERM.
	Stopping Kind = "stopping"
	Called   Kind = "called"
)

// Record is one thing that has happened in a pod.
type Record struct {
	Kind Kind
	// Time is when a call began.
	Time time.Time

	// These are for Started. Volumes has the content of each /volumes/NAME/value, by NAME.
	UID, IP, APIAddress string            `json:",omitempty"`
	Volumes             map[string]string `json:",omitempty"`

	// These are for Called. Answer is the name of the pod that served, if it was a probe.
	Answer, Failure string    `json:",omitempty"`
	Ended           time.Time `json:",omitzero"`
}

// Read returns a pod's records.
func Read(file string) ([]Record, error) {
	text, err := os.ReadFile(file)
	var records []Record
	for line := range bytes.Lines(text) {
		var r Record
		// The last line may not be whole yet.
		if json.Unmarshal(line, &r) == nil {
			records = append(records, r)
		}
	}
	return records, err
}
