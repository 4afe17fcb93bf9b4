package pgstore

import (
	"context"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"

	"github.com/idempotency/idempotency/internal/wait"
)

// sweepTimeout frees the sweeper from a connection that has gone silent.
const sweepTimeout = time.Minute

// Sweep deletes expired records and returns how many, also after an error.
// Expired records count as absent already, so this only reclaims space.
//
// It works in short transactions, rests for as long as each one took, and skips
// rows that are in use. Any number of processes may sweep at once.
func (s *Store) Sweep(ctx context.Context) (deleted int64, err error) {
	if err := s.foldAll(ctx); err != nil {
		return 0, fmt.Errorf("pgstore: sweep: %w", err)
	}
	var since pgtype.Timestamptz
	for {
		start := time.Now()
		step, err := s.sweepOnce(ctx, since)
		if err != nil {
			return deleted, fmt.Errorf("pgstore: sweep: %w", err)
		}
		deleted += int64(step.deleted)
		if step.examined < s.cfg.sweepBatch {
			return deleted, nil
		}
		since = step.reached
		if err := wait.Sleep(ctx, time.Since(start)); err != nil {
			return deleted, fmt.Errorf("pgstore: sweep: %w", err)
		}
	}
}

// foldAll folds the answers that no guard has, as after a crash. Otherwise an answer
// would be deleted only when its claim expires, which may be weeks after its own TTL.
func (s *Store) foldAll(ctx context.Context) error {
	after := pgtype.UUID{Valid: true}
	for {
		start := time.Now()
		ids, err := s.foldPage(ctx, after)
		if err != nil || len(ids) < int(s.cfg.sweepBatch) {
			return err
		}
		after = ids[len(ids)-1]
		if err := wait.Sleep(ctx, time.Since(start)); err != nil {
			return err
		}
	}
}

func (s *Store) foldPage(ctx context.Context, after pgtype.UUID) (ids []pgtype.UUID, err error) {
	ctx, cancel := context.WithTimeout(ctx, sweepTimeout)
	defer cancel()
	err = s.transactSlow(ctx, s.sql.unfolded, []any{after, s.cfg.sweepBatch}, func(rows pgx.Rows) error {
		ids = append(ids, pgtype.UUID{})
		return rows.Scan(&ids[len(ids)-1])
	})
	if err != nil || len(ids) == 0 {
		return nil, err
	}
	return ids, s.transactSlow(ctx, s.sql.fold, []any{ids, 0}, ignoreRow)
}

func ignoreRow(pgx.Rows) error { return nil }

type sweepStep struct {
	examined, deleted int32
	reached           pgtype.Timestamptz
}

func (s *Store) sweepOnce(ctx context.Context, since pgtype.Timestamptz) (sweepStep, error) {
	ctx, cancel := context.WithTimeout(ctx, sweepTimeout)
	defer cancel()
	var step sweepStep
	err := s.transactSlow(ctx, s.sql.sweep, []any{since, s.cfg.sweepBatch}, func(rows pgx.Rows) error {
		return rows.Scan(&step.examined, &step.deleted, &step.reached)
	})
	return step, err
}

func (s *Store) sweepPeriodically(ctx context.Context) {
	for wait.Sleep(ctx, s.cfg.sweepInterval) == nil {
		if _, err := s.Sweep(ctx); err != nil && ctx.Err() == nil {
			s.cfg.logger.WarnContext(ctx, "idempotency: expired records were not swept", "error", err)
		}
	}
}
