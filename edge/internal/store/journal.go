package store

import (
	"bytes"
	"encoding/binary"
	"errors"
	"io"
	"os"
	"time"

	"github.com/fxamacker/cbor/v2"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/metarelay/metarelay/edge/internal/seal"
	"github.com/metarelay/metarelay/pkg/protocol"
)

const (
	journalSuffix = ".changes"
	// maxJournal bounds the file, with any disk budget.
	maxJournal = 4 << 20
	// foldAfter bounds how long an entry stays in it, and so how long the disk keeps what that has replaced.
	foldAfter = time.Hour
	// An entry begins with its length, and that length's complement.
	entryHead = 8
)

var journalContext = []byte("journal")

// journalEntry is a commit that the database lacks. It counts only for a view whose record has the stamp From.
type journalEntry struct {
	_        struct{} `cbor:",toarray"`
	View     int64
	From, To uint64
	// Record, as JSON, takes the place of what follows. It comes with saved marks.
	Record []byte

	Version      uint64
	Digest       protocol.Digest
	Bytes, Index int64
	Quiet        Quiet
	CurrentAt    int64
	Patches      []journalPatch
}

type journalPatch struct {
	_    struct{} `cbor:",toarray"`
	Base protocol.Digest
	// Object is the encoded result.
	Object, Delta []byte
}

// journal is a file to which small commits are appended. That dirties one page of the disk, where the
// database would write the whole body and a dozen pages, twice. The disk's writing guards it.
type journal struct {
	path string
	// file is nil until it is written.
	file        *os.File
	closed      bool
	key         seal.Key
	size, limit int64
	// foldAt is when it is to be emptied, and zero while it is empty.
	foldAt   time.Time
	unsynced bool
	// patched has the keys of the objects that it has text of.
	patched sets.Set[string]
}

// readJournal returns the entries up to the first that is not whole, and where that begins.
// A power cut leaves nothing but zeros from some point within that one. Anything else is damage.
func readJournal(path string, key seal.Key) (entries []*journalEntry, size int64, damaged bool) {
	file, err := os.Open(path)
	if err != nil {
		return nil, 0, false
	}
	defer file.Close()
	rest, _ := io.ReadAll(io.LimitReader(file, maxJournal)) // what cannot be read is lost, as to a power cut
	for {
		entry, extent := firstEntry(rest, key)
		if entry == nil {
			return entries, size, len(bytes.TrimRight(rest, "\x00")) >= extent
		}
		entries = append(entries, entry)
		rest = rest[extent:]
		size += int64(extent)
	}
}

// firstEntry returns nil if that is not whole. Its extent is then as far as its head can be trusted to tell.
func firstEntry(rest []byte, key seal.Key) (entry *journalEntry, extent int) {
	if len(rest) < entryHead {
		return nil, entryHead
	}
	length := binary.BigEndian.Uint32(rest)
	if length > maxJournal || binary.BigEndian.Uint32(rest[4:]) != ^length {
		return nil, entryHead
	}
	extent = entryHead + int(length)
	if extent > len(rest) {
		return nil, extent
	}
	plain, err := key.Open(rest[entryHead:extent], journalContext)
	if err != nil || cbor.Unmarshal(plain, &entry) != nil {
		return nil, extent
	}
	return entry, extent
}

func withHead(sealed []byte) []byte {
	length := uint32(len(sealed)) //nolint:gosec // a commit is far smaller
	head := binary.BigEndian.AppendUint32(nil, length)
	head = binary.BigEndian.AppendUint32(head, ^length)
	return append(head, sealed...)
}

func (j *journal) open() (err error) {
	switch {
	case j.closed:
		return errClosed
	case j.file != nil:
		return nil
	}
	if j.file, err = os.OpenFile(j.path, os.O_RDWR|os.O_CREATE, 0o600); err == nil {
		_ = syncPath(dirOf(j.path)) // a power cut may then take more, but leaves a whole state
	}
	return err
}

func (j *journal) foldSoon() { j.foldAt = time.Unix(1, 0) }

func (j *journal) due() bool { return !j.foldAt.IsZero() && time.Now().After(j.foldAt) }

// append says whether the entry is there. The next overwrites what a failure has left.
func (j *journal) append(entry *journalEntry) bool {
	plain, err := cbor.Marshal(entry)
	if err != nil || j.open() != nil {
		return false
	}
	framed := withHead(j.key.Seal(plain, journalContext))
	if j.size+int64(len(framed)) > j.limit {
		j.foldSoon()
		return false
	}
	if _, err := j.file.WriteAt(framed, j.size); err != nil {
		j.foldSoon()
		return false
	}
	if j.foldAt.IsZero() {
		j.foldAt = time.Now().Add(foldAfter)
	}
	j.size += int64(len(framed))
	j.unsynced = true
	return true
}

func (j *journal) sync() error {
	if !j.unsynced {
		return nil
	}
	err := j.file.Sync()
	j.unsynced = err != nil
	return err
}

// empty may be called only when the database has all that the entries say, and is synced.
func (j *journal) empty() error {
	if err := j.open(); err != nil {
		return err
	}
	if err := j.file.Truncate(0); err != nil {
		return err
	}
	j.size, j.foldAt, j.unsynced = 0, time.Time{}, true
	j.patched.Clear()
	return nil
}

func (j *journal) close() error {
	j.closed = true
	if j.file == nil {
		return nil
	}
	err := errors.Join(j.sync(), j.file.Close())
	j.file, j.unsynced = nil, false
	return err
}
