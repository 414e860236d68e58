// Package cloudcore runs KubeEdge's CloudCore, unpatched, with the relay as two more of its modules.
// It is a Go module of its own, since KubeEdge needs its forks of Kubernetes in place of the k8s.io modules.
package cloudcore

import (
	"context"
	"fmt"
	"os"

	"github.com/kubeedge/kubeedge/cloud/cmd/cloudcore/app"
	"github.com/spf13/cobra"
	"k8s.io/component-base/logs"
	"k8s.io/klog/v2"

	"github.com/metarelay/metarelay/cloud"
	"github.com/metarelay/metarelay/internal/version"
)

// Main runs CloudCore's own command line, and returns the exit code. The relay's file is laid over config.
// Without that file the relay is off.
func Main(config cloud.Config) int {
	command := app.NewCloudCoreCommand()
	addFileFlag(command)
	runCloudCore := command.Run
	command.RunE = func(cmd *cobra.Command, args []string) error {
		cmd.SilenceUsage = true
		switch on, err := loadSettings(cmd, &config); {
		case err != nil:
			return fmt.Errorf("the relay's settings: %w", err)
		case on:
			return runWithRelay(config, func() { runCloudCore(cmd, args) })
		}
		runCloudCore(cmd, args)
		return nil
	}
	logs.InitLogs()
	defer logs.FlushLogs()
	if command.Execute() != nil {
		return 1
	}
	return 0
}

// runWithRelay ends the process together with the relay: one that has failed would otherwise leave CloudCore looking healthy.
func runWithRelay(config cloud.Config, runCloudCore func()) error {
	klog.InfoS("Starting the relay in CloudCore", "version", version.Get())
	relay, err := cloud.Register(context.Background(), config)
	if err != nil {
		return fmt.Errorf("the relay cannot start: %w", err)
	}
	signals, stopped := takeStopSignals(), make(chan error, 1)
	go runCloudCore()
	go func() { stopped <- relay.Wait() }()
	select {
	case received := <-signals:
		err = shutDown(relay, received, signals)
	case err = <-stopped:
	}
	if err != nil {
		return fmt.Errorf("the relay has failed: %w", err)
	}
	return nil
}

// shutDown leaves CloudCore serving until the process exits, since its own shutdown is no more than an exit. A second signal cuts the drain short.
func shutDown(relay *cloud.Relay, received os.Signal, signals <-chan os.Signal) error {
	klog.InfoS("Draining the relay before CloudCore exits", "signal", received.String())
	ctx, hurry := context.WithCancel(context.Background())
	defer hurry()
	go func() {
		<-signals
		hurry()
	}()
	return relay.Shutdown(ctx)
}
