// Command cloudcore is KubeEdge's CloudCore with the relay inside.
package main

import (
	"os"

	"github.com/metarelay/metarelay/cloud"
	"github.com/metarelay/metarelay/cloud/cloudcore"
)

func main() {
	os.Exit(cloudcore.Main(cloud.DefaultConfig()))
}
