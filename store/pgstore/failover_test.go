package pgstore_test

import (
	"context"
	"errors"
	"net"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/jackc/pgx/v5/pgxpool"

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
	// admin is connected to the primary.
	admin *pgxpool.Pool
}

func startReplicated(t *testing.T) replicated {
	primary := servertest.Postgres(t, "fsync=off")
	r := replicated{primary: primary, link: servertest.Proxy(t, primary.Addr), admin: connect(t, primary.URL)}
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
