package pgstore_test

import (
	"context"
	"errors"
	"log/slog"
	"net"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/dev/servers"
	"github.com/idempotency/idempotency/internal/dev/servers/servertest"
	"github.com/idempotency/idempotency/store"
	"github.com/idempotency/idempotency/store/pgstore"
)

// replicated is a primary with the store's schema, and its standby.
type replicated struct {
	primary, standby *servers.Postgres
	// link carries the replication.
	link *servers.Proxy
	// admin is connected to the primary, and never waits for the standby.
	admin *pgxpool.Pool
}

func startReplicated(t *testing.T, settings ...string) replicated {
	primary := servertest.Postgres(t, append(settings, "fsync=off")...)
	r := replicated{primary: primary, link: servertest.Proxy(t, primary.Addr)}
	r.admin = connect(t, primary.URL+"&synchronous_commit=local")
	execSQL(t, r.admin, createLedger)
	check(t, pgstore.Migrate(t.Context(), r.admin))
	var err error
	r.standby, err = servers.StartStandby(primary, r.link.Addr)
	servertest.Check(t, err)
	t.Cleanup(r.standby.Close)
	return r
}

// hostName stands for a DNS name. Changing it affects only new connections.
type hostName struct {
	server atomic.Pointer[servers.Postgres]
}

func (n *hostName) resolve(cfg *pgxpool.Config) {
	cfg.ConnConfig.DialFunc = func(ctx context.Context, network, _ string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, network, n.server.Load().Addr)
	}
}

func TestStoreLeavesAReadOnlyServer(t *testing.T) {
	t.Parallel()
	r := startReplicated(t)
	r.link.Cut()
	onPrimary := open(t, r.admin)

	// Each call is given a claim that only the primary has.
	calls := map[string]func(*pgstore.Store, store.ID, store.Record) error{
		"claim": func(st *pgstore.Store, _ store.ID, _ store.Record) error {
			return errorOf(st.Put(t.Context(), random(), store.Version{}, held()))
		},
		"save": func(st *pgstore.Store, id store.ID, rec store.Record) error {
			return errorOf(st.Put(t.Context(), id, rec.Version, done("answer")))
		},
		"sweep": func(st *pgstore.Store, _ store.ID, _ store.Record) error {
			return errorOf(st.Sweep(t.Context()))
		},
		"read": func(st *pgstore.Store, id store.ID, rec store.Record) error {
			got, err := st.Get(t.Context(), id)
			if err == nil && !got.Is(rec) {
				return errors.New("the record is stale")
			}
			return err
		},
		"scan": func(st *pgstore.Store, _ store.ID, _ store.Record) error {
			page, err := st.Scan(t.Context(), store.Query{Limit: 1})
			if err == nil && len(page.Entries) == 0 {
				return errors.New("the page is stale")
			}
			return err
		},
	}
	for what, call := range calls {
		t.Run(what, func(t *testing.T) {
			var name hostName
			name.server.Store(r.standby)
			st, err := pgstore.New(t.Context(), connect(t, r.primary.URL, name.resolve))
			check(t, err)
			defer st.Close()
			id, rec := claim(t, onPrimary)
			var wg sync.WaitGroup
			for range 16 {
				wg.Go(func() {
					if call(st, id, rec) == nil {
						t.Error("the call worked on the standby")
					}
				})
			}
			wg.Wait()

			name.server.Store(r.primary)
			check(t, call(st, id, rec))
		})
	}
}

// A primary may be made read-only during a switchover.
func TestStoreLeavesAServerThatRefusesWrites(t *testing.T) {
	t.Parallel()
	url := database(t)
	admin := connect(t, url, func(cfg *pgxpool.Config) { cfg.ConnConfig.RuntimeParams["default_transaction_read_only"] = "off" })
	check(t, pgstore.Migrate(t.Context(), admin))
	alter := "ALTER DATABASE " + admin.Config().ConnConfig.Database
	execSQL(t, admin, alter+" SET default_transaction_read_only = on")
	st, err := pgstore.New(t.Context(), connect(t, url))
	check(t, err)
	defer st.Close()
	if _, err := st.Put(t.Context(), random(), store.Version{}, held()); !errors.Is(err, store.ErrNotWritten) {
		t.Fatalf("got %v, want ErrNotWritten", err)
	}
	execSQL(t, admin, alter+" RESET default_transaction_read_only")
	claim(t, st)
}

func startSynchronous(t *testing.T) replicated {
	return startReplicated(t, "synchronous_standby_names=*", "client_min_messages=error")
}

const waitingSessions = " FROM pg_stat_activity WHERE wait_event = 'SyncRep'"

// interrupt runs call, and calls stop whenever a commit waits for the standby.
func (r replicated) interrupt(t *testing.T, stop func(), call func() error) error {
	result := make(chan error, 1)
	go func() { result <- call() }()
	eventually(t, "the call has returned", func() bool {
		if number(t, r.admin, "SELECT count(*)"+waitingSessions) > 0 {
			stop()
		}
		return len(result) > 0
	})
	return <-result
}

func (r replicated) failOver(t *testing.T) *pgxpool.Pool {
	r.primary.Kill()
	promoted := connect(t, r.standby.URL)
	execSQL(t, promoted, "SELECT pg_promote()")
	return promoted
}

func TestCancelledCommitRunsNoKeyTwice(t *testing.T) {
	t.Parallel()
	r := startSynchronous(t)
	pool := connect(t, r.primary.URL)
	st := open(t, pool)
	guard, err := idempotency.New(st, idempotency.SharedScope,
		idempotency.WithStoreTimeout(time.Minute), idempotency.WithLogger(slog.New(slog.DiscardHandler)))
	check(t, err)
	defer guard.Close(ended(t.Context())) // With no standby, it could never give back its claim.
	before := once{t: t, st: st, pool: pool, guard: guard}
	claim(t, st)
	r.link.Cut()

	// A handler's own commit is cancelled, which leaves its row and its answer visible.
	pay := func(ctx context.Context, o once) error {
		return errorOf(o.do("pay", func(handler context.Context) (string, error) {
			return "receipt", pgx.BeginFunc(ctx, o.pool, func(tx pgx.Tx) error {
				return errors.Join(errorOf(tx.Exec(ctx, "INSERT INTO ledger VALUES ('pay', 'receipt')")),
					idempotency.Complete(handler, o.st.InTx(tx), "receipt"))
			})
		}))
	}
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	paying := before.with(single)
	_ = r.interrupt(t, cancel, func() error { return pay(ctx, paying) }) // It races with the cancel request.
	eventually(t, "the row is visible", func() bool { return number(t, r.admin, "SELECT count(*) FROM ledger") == 1 })

	runs := 0
	charge := func(o once) error {
		return errorOf(o.do("charge", func(context.Context) (string, error) { runs++; return "paid", nil }))
	}
	// An operator cancels the statements that hang, the claim among them.
	cancelWaiting := func() { execSQL(t, r.admin, "SELECT pg_cancel_backend(pid)"+waitingSessions) }
	err = r.interrupt(t, cancelWaiting, func() error { return charge(before) })
	if err == nil {
		t.Error("the call succeeded, though the standby lacks its claim")
	}

	pool = r.failOver(t)
	if n := number(t, pool, "SELECT count(*) FROM ledger"); n != 0 {
		t.Fatalf("the standby has %d ledger rows", n)
	}
	after := once{t: t, st: open(t, pool), pool: pool}.with()
	for range 2 {
		check(t, charge(after))
		check(t, pay(t.Context(), after.with(single)))
	}
	if runs != 1 {
		t.Errorf("the handler ran %d times", runs)
	}
	expectOneRow(t, pool, "pay", "receipt")
}

func TestRepeatedPutWaitsForTheStandby(t *testing.T) {
	t.Parallel()
	r := startSynchronous(t)
	st := open(t, connect(t, r.primary.URL))
	claim(t, st)
	r.link.Cut()

	id, rec := store.ID(random()), held()
	for try := range 2 {
		ctx, cancel := context.WithCancel(t.Context())
		err := r.interrupt(t, cancel, func() error { return errorOf(st.Put(ctx, id, store.Version{}, rec)) })
		cancel()
		if err == nil {
			t.Fatalf("try %d succeeded, though the standby lacks the claim", try)
		}
		eventually(t, "the claim is visible", func() bool { return number(t, r.admin, "SELECT count(*) FROM idempotency_records") == 2 })
	}
	check(t, r.link.Heal())
	put(t, st, id, store.Version{}, rec)
	expect(t, open(t, r.failOver(t)), id, rec)
}
