package pgstore_test

import (
	"cmp"
	"context"
	"crypto/rand"
	"net"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/dev/testpb"
	"github.com/idempotency/idempotency/store"
	"github.com/idempotency/idempotency/store/pgstore"
)

// The ledger has no unique index, so that a second run would show.
const createLedger = "CREATE TABLE ledger (account text, receipt text)"

type stage string

const (
	beforeComplete stage = "before Complete"
	beforeCommit   stage = "before the commit"
	duringCommit   stage = "during the commit"
	afterCommit    stage = "after the commit"
)

// bank commits each charge's ledger row together with its answer.
type bank struct {
	testpb.UnimplementedBankServer
	pool  *pgxpool.Pool
	store *pgstore.Store
	// via, if set, stands between the guard and store.
	via   store.Store
	level pgx.TxIsoLevel
	// at is called as a charge passes each stage, and may fail it.
	at func(stage, *testpb.Request) error
}

func (b *bank) Charge(ctx context.Context, req *testpb.Request) (*testpb.Response, error) {
	resp := &testpb.Response{Receipt: rand.Text()}
	err := pgx.BeginTxFunc(ctx, b.pool, pgx.TxOptions{IsoLevel: b.level}, func(tx pgx.Tx) error {
		if _, err := tx.Exec(ctx, "INSERT INTO ledger VALUES ($1, $2)", req.Account, resp.Receipt); err != nil {
			return err
		}
		if err := b.at(beforeComplete, req); err != nil {
			return err
		}
		if err := idempotency.Complete(ctx, b.store.InTx(tx), resp); err != nil {
			return err
		}
		return b.at(beforeCommit, req)
	})
	if err != nil {
		return nil, idempotency.OutcomeUnknown(err)
	}
	return resp, b.at(afterCommit, req)
}

func (b *bank) listen(opts ...idempotency.Option) (addr string, stop func() error, err error) {
	guard, err := idempotency.New(cmp.Or[store.Store](b.via, b.store), idempotency.SharedScope, opts...)
	if err != nil {
		return "", nil, err
	}
	lis, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return "", nil, err
	}
	srv := grpc.NewServer(grpc.UnaryInterceptor(guard.UnaryServerInterceptor()))
	testpb.RegisterBankServer(srv, b)
	go srv.Serve(lis) //nolint:errcheck // A failure shows in the calls.
	return lis.Addr().String(), func() error {
		srv.Stop()
		ctx, cancel := context.WithTimeout(context.Background(), 20*time.Second)
		defer cancel()
		return guard.Close(ctx)
	}, nil
}

func (b *bank) serve(t *testing.T, opts ...idempotency.Option) testpb.BankClient {
	addr, stop, err := b.listen(opts...)
	check(t, err)
	t.Cleanup(func() { check(t, stop()) })
	return dial(t, addr)
}

func dial(t *testing.T, addr string) testpb.BankClient {
	conn, err := grpc.NewClient(addr, grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithUnaryInterceptor(idempotency.UnaryClientInterceptor()))
	check(t, err)
	t.Cleanup(func() { conn.Close() })
	return testpb.NewBankClient(conn)
}

// charge uses the account's name as the key.
func charge(t *testing.T, client testpb.BankClient, account string) (receipt string, err error) {
	ctx, cancel := context.WithTimeout(t.Context(), 30*time.Second)
	defer cancel()
	resp, err := client.Charge(idempotency.ContextWithKey(ctx, account), &testpb.Request{Account: account})
	return resp.GetReceipt(), err
}

func expectOneRow(t *testing.T, pool *pgxpool.Pool, account, receipt string) {
	t.Helper()
	rows, _ := pool.Query(t.Context(), "SELECT receipt FROM ledger WHERE account = $1", account)
	got, err := pgx.CollectRows(rows, pgx.RowTo[string])
	if err != nil || len(got) != 1 || got[0] != receipt {
		t.Errorf("%s: the ledger has %q (%v), and the client %q", account, got, err, receipt)
	}
}
