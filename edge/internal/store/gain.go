package store

import (
	"database/sql"
	"encoding/json"
)

// selectUnshared totals the bodies that only the views in a JSON array hold or have staged.
const selectUnshared = `WITH going(view) AS (SELECT value FROM json_each(?))
	SELECT count(*), coalesce(sum(size), 0) FROM bodies WHERE id IN (
		SELECT body FROM members AS m WHERE view IN going
		AND NOT EXISTS (SELECT 1 FROM members INDEXED BY members_by_key WHERE key = m.key AND body = m.body AND view NOT IN going)
		AND NOT EXISTS (SELECT 1 FROM loose WHERE body = m.body AND staged_by != 0 AND staged_by NOT IN going))`

// Gain returns how much of the budget dropping some views would free. A body that another view has stays.
func (all *Views) Gain(views ...*View) (bytes int64, err error) {
	var members int64
	ids := make([]int64, len(views))
	for i, v := range views {
		content := &v.Record().Content
		ids[i] = v.id
		members += int64(content.Objects)
		bytes += viewOverhead + excessOf(content)
	}
	array, _ := json.Marshal(ids) // numbers cannot fail
	var unshared totals
	err = all.disk.read(func(c *connection) error {
		return c.each(selectUnshared, func(rows *sql.Rows) error { return rows.Scan(&unshared.bodies, &unshared.bytes) }, string(array))
	})
	return bytes + unshared.bytes + max(members-unshared.bodies, 0)*memberOverhead, err
}
