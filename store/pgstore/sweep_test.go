package pgstore_test

import (
	"errors"
	"log/slog"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/idempotency/idempotency/store"
	"github.com/idempotency/idempotency/store/pgstore"
)

func rowCount(t *testing.T, pool *pgxpool.Pool) int64 {
	return number(t, pool, "SELECT (SELECT count(*) FROM idempotency_records) + count(*) FROM idempotency_records_answers")
}

func TestReplicasSweepTogether(t *testing.T) {
	t.Parallel()
	st, pool := fresh(t)
	id, rec := claim(t, st)
	const expired = 5000
	fillExpired(t, pool, expired)

	var total atomic.Int64
	var wg sync.WaitGroup
	for range 3 {
		replica := open(t, pool, pgstore.WithSweepBatch(73))
		wg.Go(func() {
			n, err := replica.Sweep(t.Context())
			if err != nil {
				t.Error(err)
			}
			total.Add(n)
		})
	}
	wg.Wait()
	if left := rowCount(t, pool); total.Load() != expired || left != 1 {
		t.Errorf("deleted %d rows and left %d", total.Load(), left)
	}
	expect(t, st, id, rec)
}

type logLines chan string

func (l logLines) Write(p []byte) (int, error) {
	select {
	case l <- string(p):
	default:
	}
	return len(p), nil
}

func TestSweeperRunsByItselfAndOutlivesAFailure(t *testing.T) {
	t.Parallel()
	log := make(logLines, 1)
	_, pool := fresh(t, pgstore.WithSweepInterval(10*time.Millisecond), pgstore.WithLogger(slog.New(slog.NewTextHandler(log, nil))))
	execSQL(t, pool, "ALTER TABLE idempotency_records RENAME TO away")
	if line := <-log; !strings.Contains(line, "not swept") {
		t.Errorf("logged %q", line)
	}
	execSQL(t, pool, "ALTER TABLE away RENAME TO idempotency_records")
	fillExpired(t, pool, 100)
	eventually(t, "the rows are swept", func() bool { return rowCount(t, pool) == 0 })
}

func TestAnswerOutlivesItsExpiredClaim(t *testing.T) {
	t.Parallel()
	st, pool := fresh(t)
	refuse := func(id store.ID) {
		if got, err := st.Put(t.Context(), id, store.Version{}, held()); err != nil || !got.Is(committed) {
			t.Fatalf("got %+v, %v, want the committed answer", got, err)
		}
	}
	sweepNothing := func() {
		if n, err := st.Sweep(t.Context()); n != 0 || err != nil {
			t.Fatalf("Sweep deleted %d rows: %v", n, err)
		}
	}
	id, rec := claim(t, st)
	tx := begin(t, pool, pgx.ReadCommitted)
	check(t, complete(t, st.InTx(tx), id, rec))
	brief := renewed(rec)
	brief.Lease, brief.TTL = time.Millisecond, time.Millisecond
	put(t, st, id, rec.Version, brief)
	awaitExpiry(t, st, id)

	sweepNothing()
	if _, err := st.Put(t.Context(), id, store.Version{}, held()); !errors.Is(err, store.ErrBusy) {
		t.Fatalf("a claim during the transaction: got %v, want ErrBusy", err)
	}
	check(t, tx.Commit(t.Context()))
	refuse(id)
	sweepNothing()
	refuse(id)
	if n := rowCount(t, pool); n != 1 {
		t.Errorf("%d rows are left, want the answer folded into one", n)
	}
}

func TestAnswerIsSweptAtItsOwnTTL(t *testing.T) {
	t.Parallel()
	st, pool := fresh(t, pgstore.WithSweepBatch(2))
	commit := func(ttl time.Duration) store.ID {
		id, rec := claim(t, st)
		tx := begin(t, pool, pgx.ReadCommitted)
		check(t, st.InTx(tx).Complete(t.Context(), id, rec.Version.Owner, committed.Data, ttl))
		check(t, tx.Commit(t.Context()))
		return id
	}
	for range 5 {
		awaitExpiry(t, st, commit(time.Millisecond))
	}
	live := commit(time.Hour)
	// The expired answer that a creation leaves behind must not replace the new one.
	recreated := commit(time.Millisecond)
	awaitExpiry(t, st, recreated)
	tx := begin(t, pool, pgx.ReadCommitted)
	check(t, st.InTx(tx).(store.CreatingTx).Create(t.Context(), recreated, committed.Data, time.Hour))
	check(t, tx.Commit(t.Context()))

	if n, err := st.Sweep(t.Context()); n != 5 || err != nil {
		t.Errorf("Sweep deleted %d records, want 5: %v", n, err)
	}
	expect(t, st, live, committed)
	expect(t, st, recreated, committed)
	if n := number(t, pool, "SELECT count(*) FROM idempotency_records_answers WHERE id <> $1", [16]byte(recreated)); n != 0 {
		t.Errorf("%d answers were not folded", n)
	}
}

func TestExpiredAnswerFreesItsLiveClaim(t *testing.T) {
	inEachMode(t, func(t *testing.T, st *pgstore.Store, begin func() pgx.Tx) {
		for _, byOwner := range []bool{false, true} {
			id, rec := claim(t, st)
			tx := begin()
			check(t, st.InTx(tx).Complete(t.Context(), id, rec.Version.Owner, committed.Data, time.Millisecond))
			check(t, tx.Commit(t.Context()))
			awaitExpiry(t, st, id)
			if byOwner {
				expect(t, st, id, put(t, st, id, rec.Version, renewed(rec)))
			} else {
				expect(t, st, id, put(t, st, id, store.Version{}, held()))
			}
		}
	})
}

func TestScanShowsACommittedAnswerAsDone(t *testing.T) {
	t.Parallel()
	st, pool := fresh(t)
	id, rec := claim(t, st)
	tx := begin(t, pool, pgx.ReadCommitted)
	check(t, complete(t, st.InTx(tx), id, rec))
	check(t, tx.Commit(t.Context()))

	if page, err := st.Scan(t.Context(), store.Query{Limit: 10, HeldOnly: true}); err != nil || len(page.Entries) != 0 {
		t.Errorf("held records: %+v, %v", page, err)
	}
	page, err := st.Scan(t.Context(), store.Query{Limit: 10})
	if err != nil || len(page.Entries) != 1 || page.Entries[0].State != store.Done || page.Entries[0].Size != len(committed.Data) {
		t.Errorf("all records: %+v, %v", page, err)
	}
}
