package main

import (
	"context"
	"fmt"
	"iter"
	"time"

	"github.com/idempotency/idempotency/store"
)

const scanPage = 1000

// records yields every record, and ends after the first error.
func (a *app) records(ctx context.Context, st store.Store) iter.Seq2[store.Entry, error] {
	st = a.withProgress(st)
	return func(yield func(store.Entry, error) bool) {
		for q, more := (store.Query{Limit: scanPage}), true; more; more = q.Cursor != "" {
			pageCtx, cancel := context.WithTimeout(ctx, a.timeout)
			page, err := st.Scan(pageCtx, q)
			cancel()
			if err != nil {
				yield(store.Entry{}, err)
				return
			}
			for _, e := range page.Entries {
				if !yield(e, nil) {
					return
				}
			}
			q.Cursor = page.Next
		}
	}
}

// progress is a store that says on stderr how a long scan is going.
type progress struct {
	store.Store
	app          *app
	pages, found int
	reported     time.Time
}

func (a *app) withProgress(st store.Store) store.Store {
	return &progress{Store: st, app: a, reported: time.Now()}
}

func (p *progress) Scan(ctx context.Context, q store.Query) (store.Page, error) {
	page, err := p.Store.Scan(ctx, q)
	p.pages, p.found = p.pages+1, p.found+len(page.Entries)
	if page.Next != "" && time.Since(p.reported) >= p.app.progressEvery {
		fmt.Fprintf(p.app.stderr, "scanning: page %d, %d records so far\n", p.pages, p.found)
		p.reported = time.Now()
	}
	return page, err
}
