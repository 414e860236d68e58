package tools

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
)

// Blocks returns a page's blocks of code in one language.
func Blocks(page, language string) (blocks []string, err error) {
	markdown, err := os.ReadFile(filepath.Join(Root(), page))
	if err != nil {
		return nil, err
	}
	for _, rest := range strings.Split(string(markdown), "```"+language+"\n")[1:] {
		block, _, _ := strings.Cut(rest, "```")
		blocks = append(blocks, block)
	}
	return blocks, nil
}

// Documented returns the first such block that has some text.
func Documented(page, language, text string) (string, error) {
	blocks, err := Blocks(page, language)
	if err != nil {
		return "", err
	}
	for _, block := range blocks {
		if strings.Contains(block, text) {
			return block, nil
		}
	}
	return "", fmt.Errorf("no %s block of %s has %q", language, page, text)
}
