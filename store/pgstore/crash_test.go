package pgstore_test

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/dev/servers"
	"github.com/idempotency/idempotency/internal/dev/servers/servertest"
	"github.com/idempotency/idempotency/internal/dev/testpb"
	"github.com/idempotency/idempotency/store/pgstore"
)

const (
	envChildDatabase = "PGSTORE_TEST_CHILD_DATABASE"
	envChildStage    = "PGSTORE_TEST_CHILD_STAGE"
)

var crashPolicy = []idempotency.Option{
	idempotency.WithRerun(), idempotency.WithLease(time.Second), idempotency.WithWait(0),
	idempotency.WithStoreTimeout(time.Second),
}

// serveAsChild is the server that gets killed. It prints its address, and then
// a line for each handler that has stopped for good at the chosen stage.
func serveAsChild(url string) error {
	ctx := context.Background()
	pool, err := pgxpool.New(ctx, url)
	if err != nil {
		return err
	}
	st, err := pgstore.New(ctx, pool)
	if err != nil {
		return err
	}
	b := &bank{pool: pool, store: st, at: func(s stage, _ *testpb.Request) error {
		if s == stage(os.Getenv(envChildStage)) {
			fmt.Println("stopped")
			select {}
		}
		return nil
	}}
	addr, _, err := b.listen(crashPolicy...)
	if err != nil {
		return err
	}
	fmt.Println(addr)
	select {}
}

// spawn returns a child server and a function that reads its next line.
func spawn(t *testing.T, url string, stopAt stage) (*servers.Process, func() string) {
	r, w, err := os.Pipe()
	check(t, err)
	defer w.Close()
	t.Cleanup(func() { r.Close() })
	check(t, r.SetReadDeadline(time.Now().Add(time.Minute)))
	self, err := os.Executable()
	check(t, err)
	cmd := exec.Command(self)
	cmd.Env = append(os.Environ(), envChildDatabase+"="+url, envChildStage+"="+string(stopAt))
	cmd.Stdout, cmd.Stderr = w, os.Stderr
	child, err := servers.Spawn(cmd)
	check(t, err)
	t.Cleanup(child.Kill)
	return child, func() (line string) {
		check(t, errorOf(fmt.Fscanln(r, &line)))
		return line
	}
}

// holdCommits makes commits of ledger rows wait inside PostgreSQL until the
// returned transaction ends.
func holdCommits(t *testing.T, pool *pgxpool.Pool) pgx.Tx {
	execSQL(t, pool, `
		CREATE FUNCTION wait() RETURNS trigger LANGUAGE plpgsql
		AS 'BEGIN PERFORM pg_advisory_xact_lock_shared(1); RETURN NULL; END';
		CREATE CONSTRAINT TRIGGER wait AFTER INSERT ON ledger INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION wait()`)
	gate := begin(t, pool, pgx.ReadCommitted)
	check(t, errorOf(gate.Exec(t.Context(), "SELECT pg_advisory_xact_lock(1)")))
	return gate
}

func TestServerKilledAroundItsCommit(t *testing.T) {
	servertest.Slow(t, "waits for leases to lapse")
	t.Parallel()
	accounts := []string{"ann", "bob", "cat"}
	for stopAt, wantReruns := range map[stage]int{
		beforeComplete: len(accounts), beforeCommit: len(accounts), duringCommit: 0, afterCommit: 0,
	} {
		t.Run(string(stopAt), func(t *testing.T) {
			t.Parallel()
			st, pool := fresh(t)
			execSQL(t, pool, createLedger)
			var reruns atomic.Int32
			survivor := (&bank{pool: pool, store: st, at: func(s stage, _ *testpb.Request) error {
				if s == beforeComplete {
					reruns.Add(1)
				}
				return nil
			}}).serve(t, crashPolicy...)
			var gate pgx.Tx
			if stopAt == duringCommit {
				gate = holdCommits(t, pool)
			}

			child, readLine := spawn(t, pool.Config().ConnString(), stopAt)
			doomed := dial(t, readLine())
			var calls sync.WaitGroup
			for _, account := range accounts {
				calls.Go(func() {
					if _, err := charge(t, doomed, account); err == nil {
						t.Error("the killed server answered")
					}
				})
			}
			if gate == nil {
				for range accounts {
					readLine()
				}
			} else {
				eventually(t, "all are committing", func() bool {
					const waiting = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'advisory'"
					return number(t, pool, waiting) == int64(len(accounts))
				})
			}
			child.Kill()
			calls.Wait()

			if gate != nil {
				eventually(t, "the leases lapse", func() bool {
					return number(t, pool, "SELECT count(*) FROM idempotency_records WHERE lease_ends > now()") == 0
				})
				if _, err := charge(t, survivor, accounts[0]); status.Code(err) != codes.Unavailable {
					t.Errorf("while the commit is undecided: got %v, want a refusal that can be retried", err)
				}
				check(t, gate.Rollback(t.Context()))
			}
			for _, account := range accounts {
				var receipt string
				eventually(t, "the retry is answered", func() bool {
					var err error
					receipt, err = charge(t, survivor, account)
					return err == nil
				})
				expectOneRow(t, pool, account, receipt)
			}
			if got := int(reruns.Load()); got != wantReruns {
				t.Errorf("%d handlers ran again, want %d", got, wantReruns)
			}
		})
	}
}
