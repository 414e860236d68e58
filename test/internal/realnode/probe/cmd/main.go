// Command probe is the program of the tests' pods.
package main

import (
	"log"

	"github.com/metarelay/metarelay/test/internal/realnode/probe"
)

func main() {
	if err := probe.Main(); err != nil {
		log.Fatal(err)
	}
}
