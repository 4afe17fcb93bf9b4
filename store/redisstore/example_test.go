package redisstore_test

import (
	"context"
	"fmt"
	"log"

	"github.com/alicebob/miniredis/v2"
	"github.com/redis/go-redis/v9"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/store/redisstore"
)

func Example() {
	server, err := miniredis.Run() // stands in for a real Redis
	if err != nil {
		log.Fatal(err)
	}
	defer server.Close()
	rdb := redis.NewClient(&redis.Options{Addr: server.Addr()})
	defer rdb.Close()

	ctx := context.Background()
	st, err := redisstore.New(ctx, rdb, redisstore.WithPrefix("payments:"))
	if err != nil {
		log.Fatal(err)
	}
	guard, err := idempotency.New(st, idempotency.SharedScope)
	if err != nil {
		log.Fatal(err)
	}
	defer guard.Close(ctx)

	entry, err := guard.Inspect(ctx, "shared", "/payments.v1.Payments/Charge", "order-17")
	fmt.Println(entry.State, err)
	// Output: absent <nil>
}
