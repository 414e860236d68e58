package store

import (
	"errors"
)

// rebuild replaces a damaged file by a copy of what is whole. If there is no room for that,
// an urgent rebuild gives up the views: it comes from a view that the cloud is sending.
// The caller holds the disk's writing.
func (s *Store) rebuild(cause error, urgent bool) error {
	d := s.disk
	from := &original{records: map[int64]*Record{}, entries: s.all()}
	views := s.Views.All()
	for _, v := range views {
		if v.Record().Version != 0 && !v.lost.Load() {
			from.records[v.id] = v.storedRecord()
		}
	}
	var result *copied
	err := d.use(func(c *connection) (err error) {
		from.objects = objectsOfFormat2(c, d.codec)
		result, err = writeCopy(d.path, from, d.codec)
		return err
	})
	if errors.Is(err, errTooFull) && urgent {
		from.records = nil
		result, err = writeCopy(d.path, from, d.codec)
	}
	if err != nil {
		return err
	}
	return d.reopen(func() error {
		if err := adoptCopy(d.path); err != nil {
			return err
		}
		for _, v := range views {
			v.lost.Store(v.Record().Version != 0 && !result.views.Has(v.id))
			v.staged = 0
		}
		d.totals.Store(&result.totals)
		d.damage.Store(nil)
		s.report(cause, result.views.Len())
		select {
		case s.rebuilt <- struct{}{}:
		default:
		}
		return nil
	})
}
