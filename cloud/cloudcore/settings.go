package cloudcore

import (
	"errors"
	"fmt"
	"io/fs"
	"os"

	"github.com/kubeedge/kubeedge/cloud/cmd/cloudcore/app/options"
	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	"k8s.io/client-go/tools/clientcmd"
	"k8s.io/klog/v2"

	"github.com/metarelay/metarelay/cloud"
	"github.com/metarelay/metarelay/cloud/internal/cli"
	"github.com/metarelay/metarelay/internal/command"
)

const fileFlag = "metarelay-config"

// addFileFlag also adds it to the help, which lists only the flags that CloudCore knows.
func addFileFlag(cmd *cobra.Command) {
	flags := pflag.NewFlagSet("metarelay", pflag.ContinueOnError)
	flags.String(fileFlag, cli.DefaultFile, "YAML file whose keys are the flags of metarelay-cloud. The relay is off if this is empty, or if the default file does not exist.")
	cmd.Flags().AddFlagSet(flags)
	help := cmd.HelpFunc()
	cmd.SetHelpFunc(func(cmd *cobra.Command, args []string) {
		help(cmd, args)
		fmt.Fprint(cmd.OutOrStdout(), "\nRelay flags:\n\n", flags.FlagUsages())
	})
}

// loadSettings says whether the relay is to run. It is not when CloudCore will only print something, or reject its own file.
func loadSettings(cmd *cobra.Command, config *cloud.Config) (on bool, err error) {
	value := func(flag string) string { return cmd.Flag(flag).Value.String() }
	if value("minconfig") == "true" || value("defaultconfig") == "true" {
		return false, nil
	}
	file := value(fileFlag)
	if _, err := os.Stat(file); file == "" || errors.Is(err, fs.ErrNotExist) && !cmd.Flag(fileFlag).Changed {
		klog.InfoS("The relay is off, since it has no settings", "file", file)
		return false, nil
	}
	host, err := (&options.CloudCoreOptions{ConfigFile: value("config")}).Config()
	if err != nil || host.KubeAPIConfig == nil {
		return false, nil //nolint:nilerr // CloudCore says so in its own words
	}
	if err := errors.Join(applyFile(file, cmd.Flag("v"), config), config.Validate()); err != nil {
		return false, err
	}
	if config.Kubeconfig == "" && config.RESTConfig == nil {
		config.RESTConfig, err = clientcmd.BuildConfigFromFlags(host.KubeAPIConfig.Master, host.KubeAPIConfig.KubeConfig)
	}
	return true, err
}

// applyFile takes CloudCore's flag for the log level, which the two share.
func applyFile(file string, level *pflag.Flag, config *cloud.Config) error {
	settings := &cobra.Command{Use: "metarelay-cloud"}
	cli.AddClusterFlags(settings.Flags(), config)
	cli.AddRelayFlags(settings.Flags(), config)
	settings.Flags().AddFlag(level)
	return command.ApplyFile(settings, file)
}
