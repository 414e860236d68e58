// Command find prints the path of each pinned tool that it is given the name of, installing it if need be.
package main

import (
	"context"
	"fmt"
	"log"
	"os"

	"github.com/metarelay/metarelay/test/internal/tools"
)

func main() {
	log.SetFlags(0)
	for _, name := range os.Args[1:] {
		path, err := tools.Find(context.Background(), name, log.Printf)
		if err != nil {
			log.Fatal(err)
		}
		fmt.Println(path)
	}
}
