package tiered_test

import (
	"context"
	"fmt"
	"log"
	"os"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/redis/go-redis/v9"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/store"
	"github.com/idempotency/idempotency/store/memstore"
	"github.com/idempotency/idempotency/store/pgstore"
	"github.com/idempotency/idempotency/store/redisstore"
	"github.com/idempotency/idempotency/store/tiered"
)

func Example() {
	ctx := context.Background()
	pool, err := pgxpool.New(ctx, os.Getenv("DATABASE_URL"))
	if err != nil {
		log.Fatal(err)
	}
	defer pool.Close()
	pg, err := pgstore.New(ctx, pool)
	if err != nil {
		log.Fatal(err)
	}
	defer pg.Close()
	rdb := redis.NewClient(&redis.Options{Addr: os.Getenv("REDIS_ADDR")})
	defer rdb.Close()

	guard, err := idempotency.New(tiered.New(redisstore.NewCache(rdb), pg), idempotency.SharedScope)
	if err != nil {
		log.Fatal(err)
	}
	defer guard.Close(ctx)
}

// In a service, from would be the redisstore in use and to a tiered store.
func ExampleMove() {
	ctx := context.Background()
	from, to := memstore.New(), memstore.New()
	early, late := store.ID{1}, store.ID{2}
	answer := func(text string) store.Record {
		return store.Record{State: store.Done, TTL: 24 * time.Hour, Data: []byte(text)}
	}
	_, _ = from.Put(ctx, early, store.Version{}, answer("saved before the move"))

	moving := tiered.Move(from, to)
	_, _ = moving.Put(ctx, late, store.Version{}, answer("saved during the move"))

	kept, _ := moving.Get(ctx, early)
	moved, _ := to.Get(ctx, late)
	marker, _ := from.Get(ctx, late)
	fmt.Printf("%s\n%s\nin progress for old replicas: %t\n", kept.Data, moved.Data, marker.State == store.Held)
	// Output:
	// saved before the move
	// saved during the move
	// in progress for old replicas: true
}
