package pgstore

import (
	"context"
	"fmt"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"

	"github.com/idempotency/idempotency/store"
)

const maxPage = 10_000

// Scan implements [store.Store]. A page looks at no more than 10,000 rows, and
// with HeldOnly an index keeps finished records out of the way.
func (s *Store) Scan(ctx context.Context, q store.Query) (store.Page, error) {
	if q.Limit <= 0 {
		return store.Page{}, fmt.Errorf("pgstore: scan: limit %d is not positive", q.Limit)
	}
	from := pgtype.UUID{Valid: true}
	if q.Cursor != "" {
		if err := from.Scan(q.Cursor); err != nil {
			return store.Page{}, fmt.Errorf("pgstore: scan: bad cursor: %w", err)
		}
	}

	// The row after the page is the next one's cursor.
	var page store.Page
	room := min(q.Limit, maxPage)
	err := s.transactSlow(ctx, s.sql.scan, []any{from, room + 1, q.HeldOnly}, func(rows pgx.Rows) error {
		e, err := scanEntry(rows)
		switch {
		case room == 0:
			page.Next = asUUID(e.ID).String()
		case e.State == store.Held || e.State != store.Absent && !q.HeldOnly:
			page.Entries = append(page.Entries, e)
		}
		room--
		return err
	})
	if err != nil {
		return store.Page{}, fmt.Errorf("pgstore: scan: %w", err)
	}
	return page, nil
}
