package command

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"strconv"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	"go.yaml.in/yaml/v3"
)

const (
	configFlag  = "config"
	maxFileSize = 1 << 20
)

func addFile(root *cobra.Command, validate func() error) {
	path := root.PersistentFlags().String(configFlag, "", "YAML file whose keys are the names of these flags; flags win")
	root.PersistentPreRunE = func(cmd *cobra.Command, _ []string) error {
		if *path == "" {
			return nil
		}
		settings, err := readMapping(*path)
		if err != nil {
			return fmt.Errorf("--config %s: %w", *path, err)
		}
		// One start is to show every mistake, also those that only the settings together make.
		if err = applyFile(cmd, *path, settings); err != nil && cmd == root {
			return errors.Join(err, validate())
		}
		return err
	}
}

// DefaultToFile has a subcommand read a file, if that exists, unless it is given --config or another flag that shows it to be about something else.
func DefaultToFile(sub *cobra.Command, path, unlessFlag string) {
	sub.PersistentPreRunE = func(cmd *cobra.Command, args []string) error {
		if _, err := os.Stat(path); !os.IsNotExist(err) && !cmd.Flags().Changed(configFlag) && !cmd.Flags().Changed(unlessFlag) {
			if err := cmd.Flags().Set(configFlag, path); err != nil {
				return err
			}
		}
		return cmd.Root().PersistentPreRunE(cmd, args)
	}
}

// ApplyFile sets a command's flags from a file as --config does, for a program whose command line is another's.
func ApplyFile(cmd *cobra.Command, path string) error {
	settings, err := readMapping(path)
	if err != nil {
		return fmt.Errorf("%s: %w", path, err)
	}
	return applyFile(cmd, path, settings)
}

// applyFile gives each flag that the command line left alone the value of its
// key in the file. It names every mistake, and quotes no value, as one may be a token.
func applyFile(cmd *cobra.Command, path string, settings []*yaml.Node) error {
	var errs []error
	seen := map[string]bool{}
	for i := 0; i+1 < len(settings); i += 2 {
		key, value := settings[i], settings[i+1]
		var err error
		// One file serves a program and its subcommands.
		switch flag := cmd.Flags().Lookup(key.Value); {
		case seen[key.Value]:
			err = errors.New("given twice")
		case !isSetting(key.Value) || flag == nil && cmd.Root().Flags().Lookup(key.Value) == nil:
			err = fmt.Errorf("no such setting; the keys are the flags' names (see %s --help)", cmd.Root().Name())
		case flag != nil && !flag.Changed:
			err = setFlag(flag, value)
		}
		if seen[key.Value] = true; err != nil {
			errs = append(errs, fmt.Errorf("%s:%d: %q: %w", path, key.Line, key.Value, err))
		}
	}
	return errors.Join(errs...)
}

// isSetting is false for the flags that say what to do instead of how.
func isSetting(flag string) bool {
	return flag != configFlag && flag != printFlag && flag != "help" && flag != "version"
}

// readMapping returns the file's keys and values by turns.
func readMapping(path string) ([]*yaml.Node, error) {
	text, err := ReadSmallFile(path)
	if err != nil {
		return nil, err
	}
	var settings []*yaml.Node
	for decoder := yaml.NewDecoder(bytes.NewReader(text)); ; {
		var document yaml.Node
		if err := decoder.Decode(&document); errors.Is(err, io.EOF) {
			return settings, nil
		} else if err != nil {
			return nil, err
		}
		switch top := document.Content[0]; {
		case top.Kind == yaml.MappingNode:
			settings = append(settings, top.Content...)
		case top.Tag != "!!null":
			return nil, fmt.Errorf("line %d: expected lines of the form `key: value`", top.Line)
		}
	}
}

var examples = map[string]string{"duration": ", such as 90s or 24h", "size": ", such as 512Mi or 2G"}

func setFlag(flag *pflag.Flag, value *yaml.Node) error {
	if value.Kind == yaml.AliasNode {
		value = value.Alias
	}
	items := []*yaml.Node{value}
	_, isList := flag.Value.(pflag.SliceValue)
	if isList && value.Kind == yaml.SequenceNode {
		items = value.Content
	}
	for _, item := range items {
		if item.Tag == "!!null" {
			continue
		}
		text := item.Value
		if yes := false; flag.Value.Type() == "bool" && item.Decode(&yes) == nil { // YAML has more words for it
			text = strconv.FormatBool(yes)
		}
		if before := flag.Value.String(); item.Kind != yaml.ScalarNode || flag.Value.Set(text) != nil {
			if !isList {
				_ = flag.Value.Set(before) // a failed Set leaves zero, which would be named as a second mistake
			}
			return fmt.Errorf("expected a value of type %s%s", flag.Value.Type(), examples[flag.Value.Type()])
		}
	}
	return nil
}

// ReadSmallFile reads a file of settings, which has no business being large. It drops a byte order mark.
func ReadSmallFile(path string) ([]byte, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	text, err := io.ReadAll(io.LimitReader(file, maxFileSize+1))
	if err == nil && len(text) > maxFileSize {
		return nil, fmt.Errorf("%s is larger than %d bytes", path, maxFileSize)
	}
	return bytes.TrimPrefix(text, []byte("\ufeff")), err
}
