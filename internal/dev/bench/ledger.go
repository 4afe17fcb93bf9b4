package main

import (
	"context"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/proto"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/dev/testpb"
)

const ledgerTable = `CREATE TABLE ledger (
	id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, account text NOT NULL, amount bigint NOT NULL, note text NOT NULL)`

// recipe is a way to guard a handler whose one effect is a ledger row.
type recipe struct {
	name   string
	option idempotency.Option
	ownKey bool // the caller makes its keys, and so does not mark first attempts
	cached bool
}

// ledgers has as its baseline the same handler with no interceptor, and one more
// insert of key and answer.
func (b *bench) ledgers() {
	single, rerun := idempotency.WithSingleTransaction(), idempotency.WithRerun()
	for _, how := range []recipe{
		{name: "WithSingleTransaction, our client", option: single},
		{name: "WithSingleTransaction, own key", option: single, ownKey: true},
		{name: "WithRerun on pgstore", option: rerun},
		{name: "WithRerun on tiered", option: rerun, cached: true},
	} {
		rate := func(name string, callers int, delay time.Duration) {
			b.row(how.name+name, "calls/s", func(s side) float64 {
				res, _ := b.ledgerRound(s, how, callers, delay)
				return res.rate()
			})
		}
		for _, n := range []int{1, usualCallers} {
			rate(fmt.Sprintf(", %d calling", n), n, 0)
			rate(fmt.Sprintf(", %d calling, 1 ms away", n), n, time.Millisecond)
		}
		b.row(how.name+", round trips waited for", "trips", func(s side) float64 {
			res, _ := b.ledgerRound(s, how, 1, farAway)
			return res.tripsWaited()
		})
		b.row(how.name+", WAL for a call", "bytes", func(s side) float64 {
			res, wal := b.ledgerRound(s, how, usualCallers, 0)
			return float64(wal) / float64(res.calls)
		})
	}
}

// ledgerRound also returns the bytes of WAL that the round wrote.
func (b *bench) ledgerRound(s side, how recipe, callers int, delay time.Duration) (_ result, wal int) {
	db := b.database(how.cached && s == library, delay)
	defer db.close()
	call := db.payer(s, how)
	// Every connection is open and has prepared its statements.
	warm := db.drive(callers, func(i int, elapsed time.Duration) bool { return i < 3 || elapsed < b.span/4 }, call)

	const walPosition = "SELECT (pg_current_wal_insert_lsn() - '0/0')::bigint"
	before := db.number(walPosition)
	res := db.drive(callers, during(b.span+10*delay), call)
	wal = db.number(walPosition) - before

	answers := "SELECT count(*) FROM idempotency_records WHERE state = 3"
	if s == baseline {
		answers = "SELECT count(*) FROM textbook"
	}
	expect("ledger rows", db.number("SELECT count(*) FROM ledger"), warm.calls+res.calls)
	expect("answers", db.number(answers), warm.calls+res.calls)
	return res, wal
}

// payer returns a function that makes a first call, from the client's interceptor on.
func (db database) payer(s side, how recipe) func(ctx context.Context, _, _ int) error {
	pool, remember, client := db.connect(), insertByHand, grpc.UnaryClientInterceptor(addUUID)
	server := func(ctx context.Context, req any, _ *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
		return handler(ctx, req)
	}
	if s == library {
		pg, st := db.open(pool)
		server = db.guard(st, how.option)
		remember = func(ctx context.Context, tx pgx.Tx, _, resp proto.Message) error {
			return idempotency.Complete(ctx, pg.InTx(tx), resp)
		}
		if !how.ownKey {
			client = idempotency.UnaryClientInterceptor()
		}
	}
	handler := func(ctx context.Context, m any) (any, error) {
		req := m.(*testpb.Request)
		return usualResponse, pgx.BeginFunc(ctx, pool, func(tx pgx.Tx) error {
			_, err := tx.Exec(ctx, "INSERT INTO ledger (account, amount, note) VALUES ($1, $2, $3)", req.Account, req.Amount, req.Note)
			if err != nil {
				return err
			}
			return remember(ctx, tx, req, usualResponse)
		})
	}
	bank := &service{response: usualResponse}
	info := &grpc.UnaryServerInfo{Server: bank, FullMethod: testpb.Bank_Charge_FullMethodName}
	deliver := func(ctx context.Context, _ string, req, _ any, _ *grpc.ClientConn, _ ...grpc.CallOption) error {
		md, _ := metadata.FromOutgoingContext(ctx)
		resp, err := server(metadata.NewIncomingContext(ctx, md), req, info, handler)
		if err != nil {
			return err
		}
		return bank.verify(resp.(*testpb.Response))
	}
	return func(ctx context.Context, _, _ int) error {
		return client(ctx, info.FullMethod, usualRequest, nil, nil, deliver)
	}
}
