// Command shop sends one call twice through a guard on Redis, and prints how
// often its handler ran.
package main

import (
	"context"
	"fmt"
	"log"
	"os"

	"github.com/redis/go-redis/v9"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/store/redisstore"
)

func main() {
	ctx := context.Background()
	st, err := redisstore.New(ctx, redis.NewClient(&redis.Options{Addr: os.Args[1]}))
	if err != nil {
		log.Fatal(err)
	}
	guard, err := idempotency.New(st, idempotency.SharedScope)
	if err != nil {
		log.Fatal(err)
	}

	runs := 0
	handler := func(context.Context, any) (any, error) {
		runs++
		return wrapperspb.String("receipt"), nil
	}
	ctx = metadata.NewIncomingContext(ctx, metadata.Pairs(idempotency.KeyHeader, "k"))
	info := &grpc.UnaryServerInfo{FullMethod: "/shop.Shop/Charge"}
	for range 2 {
		if _, err := guard.UnaryServerInterceptor()(ctx, wrapperspb.Int64(100), info, handler); err != nil {
			log.Fatal(err)
		}
	}
	fmt.Println("runs:", runs)
}
