package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/alicebob/miniredis/v2"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/redis/go-redis/v9"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/store"
	"github.com/idempotency/idempotency/store/pgstore"
	"github.com/idempotency/idempotency/store/redisstore"
	"github.com/idempotency/idempotency/store/tiered"
)

const connectTimeout = 30 * time.Second

// storage is where keys and the ledger are kept.
type storage struct {
	keys   store.Store
	ledger ledger
	policy []idempotency.Option // what this ledger makes safe
	redis  *redis.Client

	closers []func()
}

func openStorage(ctx context.Context, cfg config) (*storage, error) {
	ctx, cancel := context.WithTimeout(ctx, connectTimeout)
	defer cancel()

	s := &storage{}
	err := s.openRedis(cfg.redisURL)
	switch {
	case err != nil:
	case cfg.postgresURL != "":
		err = s.usePostgres(ctx, cfg.postgresURL)
	default:
		s.ledger = &memoryLedger{}
		s.keys, err = redisstore.New(ctx, s.redis)
	}
	if err != nil {
		s.close()
		return nil, err
	}
	return s, nil
}

func (s *storage) openRedis(url string) error {
	if url == "" {
		embedded, err := miniredis.Run()
		if err != nil {
			return fmt.Errorf("starting the embedded Redis: %w", err)
		}
		s.closers = append(s.closers, func() { closeEmbedded(embedded) })
		embedded.ClockTTL(true)
		url = "redis://" + embedded.Addr()
	}
	opts, err := redis.ParseURL(url)
	if err != nil {
		// The parser's error may quote the password.
		return errors.New("-redis: not a URL of the form redis://[USER:PASSWORD@]HOST[:PORT][/DB]")
	}
	s.redis = redis.NewClient(opts)
	s.closers = append(s.closers, func() { _ = s.redis.Close() })
	return nil
}

// closeEmbedded first waits for the closed client's last commands, since miniredis
// panics if it serves an INFO while it is closing.
func closeEmbedded(embedded *miniredis.Miniredis) {
	for end := time.Now().Add(5 * time.Second); embedded.CurrentConnectionCount() > 0 && time.Now().Before(end); {
		time.Sleep(time.Millisecond)
	}
	embedded.Close()
}

// usePostgres is the set-up for money. PostgreSQL decides every key, and Redis
// only speeds up replays, so it may be down.
func (s *storage) usePostgres(ctx context.Context, url string) error {
	pool, err := pgxpool.New(context.WithoutCancel(ctx), url)
	if err != nil {
		// The parser's error may quote the password.
		return errors.New("-postgres: not a URL of the form postgres://[USER:PASSWORD@]HOST[:PORT]/DATABASE, or it has a bad setting")
	}
	s.closers = append(s.closers, pool.Close)

	if err := pgstore.Migrate(ctx, pool); err != nil {
		return err
	}
	pg, err := pgstore.New(ctx, pool)
	if err != nil {
		return err
	}
	s.closers = append(s.closers, pg.Close)
	s.keys = tiered.New(redisstore.NewCache(s.redis), pg)

	// This ledger commits each entry with its answer. A key that has no answer
	// therefore has no entry, and can safely run again after a crash.
	s.policy = []idempotency.Option{idempotency.WithRerun()}
	s.ledger, err = newPostgresLedger(ctx, pool, pg)
	return err
}

func (s *storage) close() {
	for _, closer := range slices.Backward(s.closers) {
		closer()
	}
}
