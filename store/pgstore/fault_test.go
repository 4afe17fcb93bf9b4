package pgstore_test

import (
	"context"
	"errors"
	"fmt"
	"net"
	"testing"
	"time"

	"github.com/idempotency/idempotency/internal/dev/servers"
	"github.com/idempotency/idempotency/internal/dev/servers/servertest"
	"github.com/idempotency/idempotency/store"
	"github.com/idempotency/idempotency/store/pgstore"
)

// proxied returns a store, with a warm connection, behind a proxy.
func proxied(t *testing.T) (*pgstore.Store, *servers.Proxy) {
	proxy := servertest.Proxy(t, cluster(t).Addr)
	st := open(t, connect(t, servers.Via(database(t), proxy.Addr)))
	claim(t, st)
	return st, proxy
}

func marked() store.Record {
	rec := held()
	rec.Data = []byte("the marked request")
	return rec
}

func TestPutIsOneRoundTrip(t *testing.T) {
	t.Parallel()
	st, proxy := proxied(t)
	// The least of several, since the pool pings a connection that was idle.
	least := 100
	for range 5 {
		before := proxy.Writes()
		id, rec := claim(t, st)
		put(t, st, id, rec.Version, done("answer"))
		least = min(least, proxy.Writes()-before)
	}
	if least != 2 {
		t.Errorf("a claim and its answer took %d round trips", least)
	}
}

func TestLostReplyIsNotCalledUnwritten(t *testing.T) {
	t.Parallel()
	st, proxy := proxied(t)
	id, rec := store.ID(random()), marked()
	proxy.LoseNextReply(string(rec.Data))
	if _, err := st.Put(t.Context(), id, store.Version{}, rec); err == nil || errors.Is(err, store.ErrNotWritten) {
		t.Fatalf("got %v, want an error that leaves the write in doubt", err)
	}
	expect(t, st, id, rec)
	put(t, st, id, store.Version{}, rec)
}

func TestReplyLostBehindPgBouncerIsNotCalledUnwritten(t *testing.T) {
	t.Parallel()
	proxy := servertest.Proxy(t, cluster(t).Addr)
	host, port, err := net.SplitHostPort(proxy.Addr)
	check(t, err)
	url := database(t)
	name := connect(t, url).Config().ConnConfig.Database
	bouncer := servertest.PgBouncer(t, cluster(t), "[databases]", fmt.Sprintf("%s = host=%s port=%s user=postgres", name, host, port))
	st := open(t, connect(t, servers.Via(url, bouncer.Addr)))
	id, rec := store.ID(random()), marked()
	proxy.LoseNextReply(string(rec.Data))
	if _, err := st.Put(t.Context(), id, store.Version{}, rec); err == nil || errors.Is(err, store.ErrNotWritten) {
		t.Fatalf("got %v, want an error that leaves the write in doubt", err)
	}
	expect(t, st, id, rec)
}

func TestClaimThatLandsAfterItsReleaseChangesNothing(t *testing.T) {
	t.Parallel()
	st, proxy := proxied(t)
	id, rec := store.ID(random()), marked()
	late := proxy.HoldNextRequest(string(rec.Data))
	ctx, cancel := context.WithCancel(t.Context())
	go func() {
		<-late.Fired()
		cancel()
	}()
	if _, err := st.Put(ctx, id, store.Version{}, rec); err == nil || errors.Is(err, store.ErrNotWritten) {
		t.Fatalf("got %v, want an error that leaves the write in doubt", err)
	}
	free := put(t, st, id, rec.Version, released(rec))
	check(t, late.Deliver())
	expect(t, st, id, free)
}

func TestHungServerEndsCallsWithTheirContext(t *testing.T) {
	t.Parallel()
	st, proxy := proxied(t)
	proxy.Hang()
	for name, call := range map[string]func(context.Context) error{
		"Put":   func(ctx context.Context) error { return errorOf(st.Put(ctx, random(), store.Version{}, held())) },
		"Get":   func(ctx context.Context) error { return errorOf(st.Get(ctx, random())) },
		"Scan":  func(ctx context.Context) error { return errorOf(st.Scan(ctx, store.Query{Limit: 1})) },
		"Sweep": func(ctx context.Context) error { return errorOf(st.Sweep(ctx)) },
	} {
		ctx, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
		if err := call(ctx); !errors.Is(err, context.DeadlineExceeded) {
			t.Errorf("%s: %v", name, err)
		}
		cancel()
	}
	check(t, proxy.Heal())
	claim(t, st)
}

func errorOf[T any](_ T, err error) error { return err }

func TestUnreachableServerIsCertainlyUnwritten(t *testing.T) {
	t.Parallel()
	st, proxy := proxied(t)
	proxy.Cut()
	// The first call may still find the old connection.
	if _, err := st.Put(t.Context(), random(), store.Version{}, held()); err == nil {
		t.Fatal("Put succeeded")
	}
	if _, err := st.Put(t.Context(), random(), store.Version{}, held()); !errors.Is(err, store.ErrNotWritten) {
		t.Errorf("got %v, want ErrNotWritten", err)
	}
	check(t, proxy.Heal())
	claim(t, st)
}

func TestRefusedStatementIsCertainlyUnwritten(t *testing.T) {
	t.Parallel()
	st, pool := fresh(t)
	execSQL(t, pool, "ALTER TABLE idempotency_records ADD CHECK (data <> 'the marked request')")
	id := store.ID(random())
	if _, err := st.Put(t.Context(), id, store.Version{}, marked()); !errors.Is(err, store.ErrNotWritten) {
		t.Errorf("got %v, want ErrNotWritten", err)
	}
	put(t, st, id, store.Version{}, held())
}

func TestFailedCommitIsAnError(t *testing.T) {
	t.Parallel()
	st, pool := fresh(t)
	execSQL(t, pool, "ALTER TABLE idempotency_records ADD UNIQUE (data) DEFERRABLE INITIALLY DEFERRED")
	claim(t, st)
	if got, err := st.Put(t.Context(), random(), store.Version{}, held()); err == nil {
		t.Errorf("got %+v from a transaction that did not commit", got)
	}
}

func TestDamagedRowNeverLooksNew(t *testing.T) {
	t.Parallel()
	for _, state := range []int{0, 9} {
		st, pool := fresh(t)
		id, _ := claim(t, st)
		execSQL(t, pool, "UPDATE idempotency_records SET state = $1", state)
		got, err := st.Put(t.Context(), id, store.Version{}, held())
		if err != nil || got.State != store.Done || got.Data != nil {
			t.Errorf("state %d: got %+v, %v, want Done with no data", state, got, err)
		}
	}
}

func TestRecordsSurviveACrash(t *testing.T) {
	t.Parallel()
	pg := servertest.Postgres(t)
	st := open(t, connect(t, pg.URL))
	id, rec := claim(t, st)
	check(t, pg.Restart())
	eventually(t, "the store has reconnected", func() bool { return errorOf(st.Get(t.Context(), id)) == nil })
	expect(t, st, id, rec)
}
