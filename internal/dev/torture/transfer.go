package main

import (
	"context"
	"errors"
	"fmt"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/wait"
	"github.com/idempotency/idempotency/store"
)

// The table has no unique index, so only the guard stands between a retry and a
// second row.
const createTransfers = `CREATE TABLE transfers (op bigint NOT NULL, process bigint NOT NULL, serial bigint NOT NULL)`

var isolationLevels = []pgx.TxIsoLevel{pgx.ReadCommitted, pgx.RepeatableRead, pgx.Serializable}

// transfer is an effect in the store's own database, committed with its answer.
// That answer is a success, whatever the script has the handler return later.
func (s *service) transfer(ctx context.Context, v *visit) (answer, error) {
	ctx, cancel := context.WithTimeout(ctx, 10*lease)
	defer cancel()
	level := v.call.Serial % uint32(len(isolationLevels))
	tx, err := s.conn.pool.BeginTx(ctx, pgx.TxOptions{IsoLevel: isolationLevels[level]})
	if err != nil {
		return answer{}, nothingDone{err}
	}
	defer func() { _ = tx.Rollback(ctx) }() // If it fails, pgx closes the connection.

	a := answerTo(v.entry(paid))
	_, err = tx.Exec(ctx, `INSERT INTO transfers VALUES ($1, $2, $3)`, int64(v.op), int64(v.call.Process), int64(v.call.Serial))
	if err == nil {
		err = idempotency.Complete(ctx, s.conn.pg.InTx(tx), a.response())
	}
	if errors.Is(err, store.ErrNotOwner) {
		must(s.bank.ledger.append(entry{Op: v.op, Kind: beaten, Call: v.call, Item: level}))
	}
	if err == nil {
		v.reach(s.bank.ledger, beforeEffect)
		err = wait.Sleep(ctx, v.script.beforeCommit)
	}
	if err != nil {
		return answer{}, nothingDone{err}
	}
	if err := v.script.errBeforeEffect(); err != nil {
		return answer{}, err
	}
	return a, tx.Commit(ctx)
}

// readTransfers returns the committed effects of each operation.
func readTransfers(ctx context.Context, pool *pgxpool.Pool) (map[opID][]entry, error) {
	effects := map[opID][]entry{}
	e := entry{Kind: paid}
	rows, _ := pool.Query(ctx, `SELECT op, process, serial FROM transfers`) // The rows carry the error.
	_, err := pgx.ForEachRow(rows, []any{&e.Op, &e.Call.Process, &e.Call.Serial}, func() error {
		effects[e.Op] = append(effects[e.Op], e)
		return nil
	})
	if err != nil {
		return nil, fmt.Errorf("reading the transfers: %w", err)
	}
	return effects, nil
}
