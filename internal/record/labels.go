package record

import (
	"iter"
	"maps"
	"slices"
	"strings"
)

// separator cannot be part of a label's name or value.
const separator = "\x00"

// Labels are names and values by turns, each followed by the separator. That takes a fraction of a map's memory.
type Labels string

// PackedLabels returns the record's labels in order, and in memory of their own.
func (r *Record) PackedLabels() Labels {
	var parts []string
	for _, name := range slices.Sorted(maps.Keys(r.Labels)) {
		parts = append(parts, name, separator, r.Labels[name], separator)
	}
	return Labels(strings.Join(parts, ""))
}

// All returns each name with its value.
func (l Labels) All() iter.Seq2[string, string] {
	return func(yield func(string, string) bool) {
		for rest := string(l); rest != ""; {
			var name, value string
			name, rest, _ = strings.Cut(rest, separator)
			value, rest, _ = strings.Cut(rest, separator)
			if !yield(name, value) {
				return
			}
		}
	}
}

// Lookup implements labels.Labels.
func (l Labels) Lookup(label string) (string, bool) {
	for name, value := range l.All() {
		if name == label {
			return value, true
		}
	}
	return "", false
}

// Has implements labels.Labels.
func (l Labels) Has(label string) bool {
	_, exists := l.Lookup(label)
	return exists
}

// Get implements labels.Labels.
func (l Labels) Get(label string) string {
	value, _ := l.Lookup(label)
	return value
}
