// Command server is the service that package compat builds with each release
// and with the working tree. It may use only what the latest release has. Under
// the build tag firstrelease, it leaves out the files that need more than unary calls.
//
// It prints its gRPC and HTTP addresses, and then serves until it is killed.
package main

import (
	"context"
	"flag"
	"fmt"
	"log"
	"net"
	"net/http"
	"os"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/redis/go-redis/v9"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/dev/testpb"
	"github.com/idempotency/idempotency/store"
	"github.com/idempotency/idempotency/store/pgstore"
	"github.com/idempotency/idempotency/store/redisstore"
	"github.com/idempotency/idempotency/store/tiered"
)

func main() {
	var (
		kind     = flag.String("store", "", "redisstore, pgstore or tiered")
		addr     = flag.String("redis", "", "the address of Redis")
		prefix   = flag.String("prefix", "", "the prefix of the keys in Redis")
		database = flag.String("postgres", "", "the URL of PostgreSQL")
		ledger   = flag.String("ledger", "", "a file that gets a line for each effect")
		encrypt  = flag.Bool("encrypt", false, "encrypt answers")
		payments = flag.String("payments", "", "the address of the service that Checkout calls")
	)
	flag.Parse()
	ctx := context.Background()
	b := &bank{ledger: must(os.OpenFile(*ledger, os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o600))}

	var st store.Store
	rdb := redis.NewClient(&redis.Options{Addr: *addr})
	if *kind == "redisstore" {
		st = must(redisstore.New(ctx, rdb, redisstore.WithPrefix(*prefix)))
	} else {
		b.pool = must(pgxpool.New(ctx, *database))
		if err := pgstore.Migrate(ctx, b.pool); err != nil {
			log.Fatal(err)
		}
		b.pg = must(pgstore.New(ctx, b.pool))
		st = b.pg
	}
	if *kind == "tiered" {
		st = tiered.New(redisstore.NewCache(rdb, redisstore.WithPrefix(*prefix)), st)
	}

	opts := append(methodOptions(), idempotency.ForMethod(testpb.Bank_Refund_FullMethodName, idempotency.WithRerun()))
	if *encrypt {
		opts = append(opts, idempotency.WithEncryption([]byte("a key of 32 bytes, for this test")))
	}
	guard := must(idempotency.New(st, idempotency.SharedScope, opts...))
	srv, routes := newServers(guard, b, *payments)
	grpcListener, httpListener := must(net.Listen("tcp", "127.0.0.1:0")), must(net.Listen("tcp", "127.0.0.1:0"))
	fmt.Println(grpcListener.Addr(), httpListener.Addr())
	go func() { log.Fatal(http.Serve(httpListener, routes)) }()
	log.Fatal(srv.Serve(grpcListener))
}

func must[T any](v T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return v
}
