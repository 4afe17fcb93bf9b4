// Command payments is a small service whose calls run once, however often they
// are retried.
//
// With no flags it starts on an embedded Redis, plays a client that loses a
// response, sends duplicates, leaves for good when a server crashes, and orders
// what cannot be shipped. It fails if the ledger or any other effect is then wrong.
// With -serve, -http or -metrics it stays up until it is interrupted.
//
// server.go has the set-up to copy, service.go the simple handlers, checkout.go
// a handler with steps and undos, and story.go the client.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"log/slog"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/idempotency/idempotency"
)

type config struct {
	redisURL, postgresURL           string
	grpcAddr, httpAddr, metricsAddr string
	delay                           time.Duration
}

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop) // a second signal ends the program at once
	os.Exit(command(ctx, os.Args[1:], os.Stdout, os.Stderr))
}

// command returns the exit status: 1 for a failure and 2 for bad usage.
func command(ctx context.Context, args []string, stdout, stderr io.Writer) int {
	var cfg config
	flags := flag.NewFlagSet("payments", flag.ContinueOnError)
	flags.SetOutput(stderr)
	flags.StringVar(&cfg.redisURL, "redis", "", "use the Redis at `URL` instead of an embedded one")
	flags.StringVar(&cfg.postgresURL, "postgres", "", "keep keys and the ledger in the PostgreSQL at `URL`, with Redis as a cache")
	flags.StringVar(&cfg.grpcAddr, "serve", "", "serve gRPC, with reflection, on `ADDR`, such as localhost:50051")
	flags.StringVar(&cfg.httpAddr, "http", "", "serve POST /v1/charges, GET /metrics and GET /readyz on `ADDR`")
	flags.StringVar(&cfg.metricsAddr, "metrics", "", "serve GET /metrics and GET /readyz on `ADDR`")
	flags.DurationVar(&cfg.delay, "delay", 50*time.Millisecond, "how long a charge takes")

	switch err := flags.Parse(args); {
	case errors.Is(err, flag.ErrHelp):
		return 0
	case err != nil:
		return 2
	case flags.NArg() > 0:
		fmt.Fprintln(stderr, "payments: only flags are accepted; see -help")
		return 2
	case cfg.delay < 0:
		fmt.Fprintln(stderr, "payments: -delay must not be negative")
		return 2
	}
	if err := run(ctx, cfg, stdout, stderr); err != nil {
		fmt.Fprintln(stderr, "payments:", err)
		return 1
	}
	return 0
}

func run(ctx context.Context, cfg config, stdout, stderr io.Writer) (err error) {
	db, err := openStorage(ctx, cfg)
	if err != nil {
		return err
	}
	defer db.close()

	outside := &sandbox{}
	defer startRelay(ctx, db.ledger, outside.publish)()

	stayUp := cfg.grpcAddr != "" || cfg.httpAddr != "" || cfg.metricsAddr != ""
	var opts []idempotency.Option
	if stayUp {
		opts = append(opts, idempotency.WithAuditLog(slog.New(slog.NewTextHandler(stderr, nil))))
	}
	srv, err := startServer(cfg, db, outside, stdout, opts...)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, srv.shutdown(context.WithoutCancel(ctx))) }()

	if !stayUp {
		return tellStory(ctx, stdout, srv.addr, db, outside)
	}
	select {
	case <-ctx.Done():
		return nil
	case err := <-srv.failed:
		return err
	}
}
