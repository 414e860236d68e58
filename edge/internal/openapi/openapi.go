// Package openapi keeps the OpenAPI documents that the node has served. They are
// large and seldom read, so they are compressed files and never stay in memory.
package openapi

import (
	"crypto/sha256"
	"encoding/hex"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"k8s.io/klog/v2"

	"github.com/metarelay/metarelay/edge/internal/datadir"
	"github.com/metarelay/metarelay/pkg/protocol"
)

const (
	filePrefix = "openapi-"
	// The files together stay within these. The one written longest ago goes first.
	maxBytes = 16 << 20
	maxFiles = 1024
)

// Cache is the documents on disk.
type Cache struct {
	dir     *datadir.Dir
	writing sync.Mutex
}

// New returns the cache in a data directory.
func New(dir *datadir.Dir) *Cache { return &Cache{dir: dir} }

func fileOf(path, accept string) string {
	sum := sha256.Sum256([]byte(path + "\x00" + accept))
	return filePrefix + hex.EncodeToString(sum[:12])
}

// Entry is a document, as the apiserver answered it.
type Entry struct {
	ETag, ContentType string
	Body              []byte
}

// Has says whether there is a file for a document.
func (c *Cache) Has(path, accept string) bool {
	_, err := os.Stat(c.dir.Path(fileOf(path, accept)))
	return err == nil
}

// Get returns nil for a document that is missing or damaged.
func (c *Cache) Get(path, accept string) *Entry {
	content, _ := c.dir.Read(fileOf(path, accept)) // what cannot be read does not decode
	frame, _ := protocol.Decode(content, protocol.MaxDownstream)
	stored, ok := frame.(*protocol.Documents)
	if !ok || len(stored.Put) != 1 || stored.Put[0].Hash() != stored.Sum {
		return nil
	}
	return &Entry{stored.Put[0].Path, stored.Put[0].ContentType, stored.Put[0].Body}
}

// Put stores a document, as a Documents frame whose one path is the ETag.
func (c *Cache) Put(path, accept string, e *Entry) {
	document := protocol.Document{Path: e.ETag, ContentType: e.ContentType, Body: e.Body}
	c.writing.Lock()
	defer c.writing.Unlock()
	if err := c.dir.Write(fileOf(path, accept), protocol.Encode(&protocol.Documents{Sum: document.Hash(), Put: []protocol.Document{document}})); err != nil {
		klog.ErrorS(err, "Cannot keep an OpenAPI document for offline use", "path", path)
	}
	c.trim()
}

func (c *Cache) trim() {
	type file struct {
		path    string
		size    int64
		written time.Time
	}
	var files []file
	entries, _ := os.ReadDir(c.dir.Path("")) // what cannot be listed cannot be trimmed
	for _, entry := range entries {
		if matches, _ := filepath.Match(filePrefix+"*", entry.Name()); !matches { // the pattern is valid
			continue
		}
		if info, err := entry.Info(); err == nil {
			files = append(files, file{c.dir.Path(entry.Name()), info.Size(), info.ModTime()})
		}
	}
	slices.SortFunc(files, func(a, b file) int { return b.written.Compare(a.written) })
	var total int64
	for i, f := range files {
		if total += f.size; total > maxBytes || i >= maxFiles {
			_ = os.Remove(f.path) // the next Put tries again
		}
	}
}
