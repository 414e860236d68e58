package command

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"unicode/utf16"

	"github.com/spf13/cobra"
)

// load returns the settings that a file and a command line give.
func load(t *testing.T, file string, args ...string) (string, error) {
	path := filepath.Join(t.TempDir(), "config.yaml")
	if err := os.WriteFile(path, []byte(file), 0o600); err != nil {
		t.Fatal(err)
	}
	cmd := &cobra.Command{Use: "program"}
	name, clouds, idle, on := cmd.Flags().String("name", "", ""), cmd.Flags().StringSlice("cloud", nil, ""), cmd.Flags().Duration("idle", 0, ""), cmd.Flags().Bool("on", false, "")
	if err := cmd.ParseFlags(args); err != nil {
		t.Fatal(err)
	}
	settings, err := readMapping(path)
	if err == nil {
		err = applyFile(cmd, path, settings)
	}
	return fmt.Sprint(*name, " ", *clouds, " ", *idle, " ", *on), err
}

func TestFileReadsTheSameHoweverItWasSaved(t *testing.T) {
	const clean, want = "name: 007\ncloud: [a, b]\nidle: 90s\non: true\n", "007 [a b] 1m30s true"
	wide := "\xff\xfe"
	for _, unit := range utf16.Encode([]rune(clean)) {
		wide += string([]byte{byte(unit), byte(unit >> 8)})
	}
	for _, file := range []string{
		clean, "\ufeff" + clean, strings.ReplaceAll(clean, "\n", "\r\n"), "---\n# note\n" + clean + "---\n", "\ufeff--- # note\r\n" + clean, wide,
		"name: '007'\ncloud: a,b\nidle: 1m30s # note\non: yes\n", `{"name": "007", "cloud": ["a", "b"], "idle": "90s", "on": true}`,
	} {
		if got, err := load(t, file); got != want || err != nil {
			t.Errorf("%q gives %q, %v", file, got, err)
		}
	}
	if got, _ := load(t, clean, "--cloud=c", "--on=false"); got != "007 [c] 1m30s false" {
		t.Errorf("flags do not win: %s", got)
	}
}

func TestEveryMistakeInAFileIsNamed(t *testing.T) {
	_, err := load(t, "shade: x\nidle: secret\nname: [a]\non: true\non: false\n")
	for _, want := range []string{`:1: "shade": no such setting`, `:2: "idle": expected a value of type duration`, `:3: "name"`, `:5: "on": given twice`} {
		if err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "secret") {
			t.Errorf("%v does not say %q, or quotes a value", err, want)
		}
	}
}

func TestTableCellsCannotSteerATerminal(t *testing.T) {
	var printed strings.Builder
	if err := PrintTable(&printed, [][]string{{"a\x1b[2J\tb\n", "c"}}); err != nil || printed.String() != "a [2J b   c\n" {
		t.Errorf("got %q, %v", printed.String(), err)
	}
}
