package main

import (
	"context"

	"github.com/jackc/pgx/v5"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/dev/testpb"
)

const ledgerTable = `CREATE TABLE ledger (
	id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, account text NOT NULL, amount bigint NOT NULL, note text NOT NULL)`

// ledgers has a handler whose one effect is a ledger row. The baseline is the same
// handler with no interceptor, and one more insert of key and answer.
func (b *bench) ledgers() {
	ours, single, rerun := idempotency.UnaryClientInterceptor(), idempotency.WithSingleTransaction(), idempotency.WithRerun()
	for _, how := range []struct {
		name  string
		on    backend
		serve transport
	}{
		{"WithSingleTransaction", onPostgres, payer(single, ours)},
		// A caller that makes its own keys does not mark its first attempts.
		{"WithSingleTransaction with own keys", onPostgres, payer(single, addUUID)},
		{"WithRerun and Complete", onPostgres, payer(rerun, ours)},
		{"WithRerun and Complete on tiered", onTiered, payer(rerun, ours)},
	} {
		l := load{on: how.on, serve: how.serve, verify: verifyLedger}
		b.rates(how.name+", local", l, 64)
		l.via = distant
		b.rates(how.name+", 1 ms away", l, 1, 64)
		if how.on == onPostgres {
			b.tripsWaited(how.name, l)
		}
	}
}

func verifyLedger(r *rig) {
	calls := int(r.keys.Load())
	expect("ledger rows", r.number("SELECT count(*) FROM ledger"), calls)
	expect("answers", r.number("SELECT (SELECT count(*) FROM idempotency_records WHERE state = 3) + count(*) FROM textbook"), calls)
}

func payer(policy idempotency.Option, client grpc.UnaryClientInterceptor) transport {
	return func(r *rig, l load, s side) caller {
		var server grpc.UnaryServerInterceptor
		pool, remember, addKey := r.pool(), insertByHand, grpc.UnaryClientInterceptor(addUUID)
		if s == library {
			pg, st := r.storeOn(pool)
			server, addKey = r.keep(must(idempotency.New(st, idempotency.SharedScope, policy))).UnaryServerInterceptor(), client
			remember = func(ctx context.Context, tx pgx.Tx, _, resp proto.Message) error {
				return idempotency.Complete(ctx, pg.InTx(tx), resp)
			}
		}
		return l.keyedBy(r, server, func(ctx context.Context, req *testpb.Request) (*testpb.Response, error) {
			r.effects.Add(1)
			return l.response, pgx.BeginFunc(ctx, pool, func(tx pgx.Tx) error {
				_, err := tx.Exec(ctx, "INSERT INTO ledger (account, amount, note) VALUES ($1, $2, $3)", req.Account, req.Amount, req.Note)
				if err != nil {
					return err
				}
				return remember(ctx, tx, req, l.response)
			})
		}, addKey)
	}
}
