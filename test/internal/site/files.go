package site

import (
	"bytes"
	"errors"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
)

// A text is looked for in pieces, since a database cuts it into pages.
const pieceSize, pieceEvery = 12, 500

// Files is the content of each file under a directory, by its path from there.
type Files map[string][]byte

// Files reads a directory that may be in use.
func (s *Site) Files(dir string) Files {
	s.T.Helper()
	files, root := Files{}, os.DirFS(dir)
	s.Must(fs.WalkDir(root, ".", func(path string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() {
			return err
		}
		content, err := fs.ReadFile(root, path)
		if errors.Is(err, fs.ErrNotExist) {
			return nil
		}
		files[path] = content
		return err
	}))
	return files
}

// PutFiles makes a directory hold these files and no others.
func (s *Site) PutFiles(dir string, files Files) {
	s.T.Helper()
	for path := range s.Files(dir) {
		s.Must(os.Remove(filepath.Join(dir, path)))
	}
	for path, content := range files {
		s.Must(os.MkdirAll(filepath.Dir(filepath.Join(dir, path)), 0o700))
		s.Must(os.WriteFile(filepath.Join(dir, path), content, 0o600))
	}
}

// Bytes is the size of all files.
func (f Files) Bytes() (total int64) {
	for _, content := range f {
		total += int64(len(content))
	}
	return total
}

// Changed names the files that differ from an earlier reading, those that came or went included.
func (f Files) Changed(before Files) []string {
	both := maps.Clone(f)
	maps.Copy(both, before)
	return slices.DeleteFunc(slices.Sorted(maps.Keys(both)), func(path string) bool {
		old, was := before[path]
		now, is := f[path]
		return was == is && bytes.Equal(old, now)
	})
}

// Holding names the files that have a piece of any of the texts. Each text has at least twelve bytes.
func (f Files) Holding(texts ...string) []string {
	pieces := map[[pieceSize]byte]bool{}
	for _, text := range texts {
		pieces[[pieceSize]byte([]byte(text[len(text)-pieceSize:]))] = true
		for at := 0; at+pieceSize <= len(text); at += pieceEvery {
			pieces[[pieceSize]byte([]byte(text[at:at+pieceSize]))] = true
		}
	}
	return slices.DeleteFunc(slices.Sorted(maps.Keys(f)), func(path string) bool { return !hasPiece(f[path], pieces) })
}

func hasPiece(content []byte, pieces map[[pieceSize]byte]bool) bool {
	for at := 0; at+pieceSize <= len(content); at++ {
		if pieces[[pieceSize]byte(content[at:])] {
			return true
		}
	}
	return false
}
