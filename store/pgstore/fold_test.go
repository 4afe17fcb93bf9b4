package pgstore_test

import (
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/idempotency/idempotency/store"
	"github.com/idempotency/idempotency/store/pgstore"
)

func TestCommittedAnswerIsFoldedApartFromClaims(t *testing.T) {
	t.Parallel()
	st, pool := fresh(t)
	batches := 0
	st.OnPuts(func([]store.Record) { batches++ })
	for _, want := range []store.Record{committed, done(strings.Repeat("large", 20_000))} {
		id, rec := claim(t, st)
		tx := begin(t, pool, pgx.ReadCommitted)
		check(t, st.InTx(tx).Complete(t.Context(), id, rec.Version.Owner, want.Data, want.TTL))
		check(t, tx.Commit(t.Context()))
		if got, err := st.Put(t.Context(), id, rec.Version, leaseEnded(rec)); err != nil || !got.Is(want) || got.TTL <= 0 {
			t.Fatalf("got %d bytes for %v, %v, want the committed answer", len(got.Data), got.TTL, err)
		}
		expect(t, st, id, want)
	}
	if rows := rowCount(t, pool); rows != 2 || batches != 2 {
		t.Errorf("two keys left %d rows, after %d batches of writes", rows, batches)
	}
}

func TestEndingTheLeaseShowsWhatBecameOfTheTransaction(t *testing.T) {
	test := func(t *testing.T, st *pgstore.Store, begin func() pgx.Tx) {
		for _, commits := range []bool{true, false} {
			id, rec := claim(t, st)
			tx := begin()
			check(t, complete(t, st.InTx(tx), id, rec))
			if got, err := st.Put(t.Context(), id, rec.Version, leaseEnded(rec)); !errors.Is(err, store.ErrBusy) {
				t.Errorf("during the transaction: got %+v, %v, want ErrBusy", got, err)
			}
			expect(t, st, id, rec)

			end, want := tx.Rollback, leaseEnded(rec)
			if commits {
				end, want = tx.Commit, committed
			}
			check(t, end(t.Context()))
			if got, err := st.Put(t.Context(), id, rec.Version, leaseEnded(rec)); err != nil || !got.Is(want) || got.TTL <= 0 {
				t.Errorf("got %+v, %v, want %+v", got, err, want)
			}
			expect(t, st, id, want)
		}
		var unfolded int
		check(t, begin().QueryRow(t.Context(), "SELECT count(*) FROM idempotency_records_answers").Scan(&unfolded))
		if unfolded != 0 {
			t.Errorf("%d answers were not folded", unfolded)
		}
	}
	inEachMode(t, test)
	pooled(t, test)
}

func TestAnswerIsSavedUnlessALiveOneWasCommitted(t *testing.T) {
	inEachMode(t, func(t *testing.T, st *pgstore.Store, begin func() pgx.Tx) {
		id, rec := claim(t, st)
		tx := begin()
		check(t, complete(t, st.InTx(tx), id, rec))
		if _, err := st.Put(t.Context(), id, rec.Version, done("own")); !errors.Is(err, store.ErrBusy) {
			t.Errorf("during the transaction: got %v, want ErrBusy", err)
		}
		check(t, tx.Rollback(t.Context()))

		tx = begin()
		check(t, complete(t, st.InTx(tx), id, rec))
		check(t, tx.Rollback(t.Context()))
		expect(t, st, id, put(t, st, id, rec.Version, done("own")))

		id, rec = claim(t, st)
		tx = begin()
		check(t, st.InTx(tx).Complete(t.Context(), id, rec.Version.Owner, committed.Data, time.Millisecond))
		check(t, tx.Commit(t.Context()))
		awaitExpiry(t, st, id)
		expect(t, st, id, put(t, st, id, rec.Version, done("own")))
	})
}

// A fold gives up the wait for its own WAL, and must not pass that on.
func TestClaimsAfterAFoldAreDurable(t *testing.T) {
	t.Parallel()
	st, pool := fresh(t)
	execSQL(t, pool, `ALTER TABLE idempotency_records ADD CHECK (state <> 1 OR current_setting('synchronous_commit') = 'on')`)
	for range 5 {
		id, rec := claim(t, st)
		tx := begin(t, pool, pgx.ReadCommitted)
		check(t, complete(t, st.InTx(tx), id, rec))
		check(t, tx.Commit(t.Context()))
		check(t, errorOf(st.Put(t.Context(), id, rec.Version, leaseEnded(rec))))
	}
}
