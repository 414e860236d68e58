package store

import (
	"database/sql"
	"fmt"
	"os"
	"time"

	"k8s.io/klog/v2"

	"github.com/metarelay/metarelay/edge/internal/seal"
)

// prepareFile leaves a database of the present format and key, or none. One that it refuses is not touched.
func (s *Store) prepareFile() error {
	d := s.disk
	s.lastKey = d.key
	found, err := readHeader(d.path)
	if corrupt(err) {
		return s.discardFile(err)
	}
	if err != nil {
		return err
	}
	if found.format > format {
		return fmt.Errorf("it has format %d, from a newer release, and this release reads up to format %d: upgrade metarelay-edge, or remove the file", found.format, format)
	}
	if err := d.key.Check(found.keyID); err != nil {
		return err
	}
	// Earlier releases kept a corrupt database here, with all that has been deleted since.
	if info, err := os.Stat(d.path + reportSuffix); err == nil && info.Size() > maxReport {
		_ = os.Remove(d.path + reportSuffix) // the next start tries again
	}
	_ = removeFiles(d.path+copySuffix, "") // likewise
	if found.format == 0 || found.format == format && found.keyID == d.key.ID() {
		return nil
	}
	s.lastKey = seal.Key{}
	klog.InfoS("Converting the database", "from", found.format, "to", format, "encrypted", d.key.ID() != 0)
	if err := convert(d.path, found, d.codec); err != nil {
		return fmt.Errorf("it is unchanged, as it cannot be converted to format %d: %w", format, err)
	}
	return nil
}

func (s *Store) open() (err error) {
	d := s.disk
	if err := s.prepareFile(); err != nil {
		return err
	}
	d.file, err = openFile(d.path, d.key.ID(), d.logBytes)
	if corrupt(err) {
		if err = s.discardFile(err); err == nil {
			d.file, err = openFile(d.path, d.key.ID(), d.logBytes)
		}
	}
	if err != nil {
		return err
	}
	if d.file.readOnly {
		d.health.note(upkeep, fmt.Errorf("%w: %w", ErrWrite, errReadOnly))
	}
	// The readers' connections are opened only when they are needed.
	c := <-d.file.writer
	defer func() { d.file.writer <- c }()
	return s.load(c)
}

func (s *Store) load(c *connection) error {
	d := s.disk
	records, damage, err := readRecords(c, d.codec)
	if err != nil {
		return err
	}
	d.noteDamage(damage)
	for id, r := range records {
		s.Views.add(id, r)
	}
	s.openJournal()
	if s.values, damage, err = readEntries(c, d.codec); err != nil {
		return err
	}
	d.noteDamage(damage)
	var counted totals
	d.noteDamage(c.each("SELECT bodies, bytes FROM totals", func(rows *sql.Rows) error { return rows.Scan(&counted.bodies, &counted.bytes) }))
	d.totals.Store(&counted)
	loose, err := c.number("SELECT EXISTS (SELECT 1 FROM loose)")
	d.noteDamage(err)
	s.leftovers = loose != 0
	// The log of an earlier process may have deleted content in it.
	d.unsynced = !d.file.readOnly
	return nil
}

// A corrupt database is not kept, because it would keep what is deleted later. A report takes its place.
const (
	reportSuffix = ".corrupt"
	maxReport    = 4 << 10
)

func (s *Store) report(cause error, views int) {
	s.corruptions.Inc()
	klog.ErrorS(cause, "The database is corrupt. It was set aside, and a new one has what was whole; the rest will come from the cloud", "wholeViews", views)
	text := fmt.Sprintf("%s: the database was corrupt, and %d views were whole: %.1000v\n", time.Now().UTC().Format(time.RFC3339), views, cause)
	_ = os.WriteFile(s.disk.path+reportSuffix, []byte(text), 0o600) // the log has it too
}

func (s *Store) discardFile(cause error) error {
	if err := removeFiles(s.disk.path, "-wal", "-shm", ""); err != nil {
		return fmt.Errorf("%w, and it cannot be replaced: %w", cause, err)
	}
	s.report(cause, 0)
	return nil
}
