package command

import (
	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	"go.yaml.in/yaml/v3"
)

const (
	printFlag = "print-config"
	// secretFlag is the one setting that is never printed.
	secretFlag = "token"
)

func addPrintConfig(root *cobra.Command) {
	wanted, run := root.Flags().Bool(printFlag, false, "print the settings in effect as a file for --config, and exit"), root.RunE
	root.RunE = func(cmd *cobra.Command, args []string) error {
		if !*wanted {
			return run(cmd, args)
		}
		file := &yaml.Node{Kind: yaml.MappingNode}
		cmd.Flags().VisitAll(func(flag *pflag.Flag) {
			if isSetting(flag.Name) {
				file.Content = append(file.Content, &yaml.Node{Kind: yaml.ScalarNode, Value: flag.Name}, valueOf(flag))
			}
		})
		return yaml.NewEncoder(cmd.OutOrStdout()).Encode(file)
	}
}

func valueOf(flag *pflag.Flag) *yaml.Node {
	text := func(value string) *yaml.Node { return &yaml.Node{Kind: yaml.ScalarNode, Tag: "!!str", Value: value} }
	switch list, isList := flag.Value.(pflag.SliceValue); {
	case isList:
		node := &yaml.Node{Kind: yaml.SequenceNode, Style: yaml.FlowStyle}
		for _, item := range list.GetSlice() {
			node.Content = append(node.Content, text(item))
		}
		return node
	case flag.Name == secretFlag && flag.Value.String() != "":
		node := text("")
		node.LineComment = "set, and not shown"
		return node
	case flag.Value.Type() == "string":
		return text(flag.Value.String())
	}
	return &yaml.Node{Kind: yaml.ScalarNode, Value: flag.Value.String()}
}
