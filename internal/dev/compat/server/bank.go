package main

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"strconv"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/dev/testpb"
	"github.com/idempotency/idempotency/store"
	"github.com/idempotency/idempotency/store/pgstore"
)

type bank struct {
	testpb.UnimplementedBankServer
	ledger *os.File
	pool   *pgxpool.Pool
	pg     *pgstore.Store
}

// Charge ends as the metadata "ending" says, which may differ between the
// attempts at one key.
func (b *bank) Charge(ctx context.Context, req *testpb.Request) (*testpb.Response, error) {
	return b.charge(ctx, req, func(resp *testpb.Response) error {
		header, trailer := receiptMetadata(resp)
		return errors.Join(grpc.SetHeader(ctx, header), grpc.SetTrailer(ctx, trailer))
	})
}

func receiptMetadata(resp *testpb.Response) (header, trailer metadata.MD) {
	return metadata.Pairs("receipt", resp.Receipt), metadata.Pairs("receipt-bin", "\x00\xff"+resp.Receipt)
}

// Refund is Charge under WithRerun.
func (b *bank) Refund(ctx context.Context, req *testpb.Request) (*testpb.Response, error) {
	return b.Charge(ctx, req)
}

// charge takes effect, passes its response to afterEffect, and ends as the metadata says.
func (b *bank) charge(ctx context.Context, req *testpb.Request, afterEffect func(*testpb.Response) error) (*testpb.Response, error) {
	ending := incoming(ctx, "ending")
	if ending == "release" {
		return nil, idempotency.NotExecuted(status.Error(codes.ResourceExhausted, "not now"))
	}
	resp := b.takeEffect(ctx, req.Payload)
	if err := afterEffect(resp); err != nil {
		return nil, err
	}
	switch ending {
	case "response":
		return resp, nil
	case "unknown":
		return nil, idempotency.OutcomeUnknown(errors.New("no reply"))
	case "complete":
		err := b.inTx(ctx, func(tx store.Tx) error { return idempotency.Complete(ctx, tx, resp) })
		// Only the committed answer can turn this into a response.
		return nil, idempotency.OutcomeUnknown(err)
	default:
		code := codes.Code(must(strconv.Atoi(ending)))
		return nil, must(status.New(code, resp.Receipt).WithDetails(resp)).Err()
	}
}

// takeEffect notes a run under its key. No two runs get the same response, and
// its amount is the number of the attempt.
func (b *bank) takeEffect(ctx context.Context, payload []byte) *testpb.Response {
	call, _ := idempotency.FromContext(ctx)
	b.note(call.Key, strconv.Itoa(os.Getpid()))
	time.Sleep(2 * time.Millisecond) // so that duplicates meet a running call
	return &testpb.Response{Receipt: rand.Text(), Amount: int64(call.Attempt), Payload: payload}
}

// note adds a line to the ledger. name has no spaces.
func (b *bank) note(name, text string) { must(fmt.Fprintln(b.ledger, name, text)) }

func (b *bank) inTx(ctx context.Context, fn func(store.Tx) error) error {
	return pgx.BeginFunc(ctx, b.pool, func(tx pgx.Tx) error { return fn(b.pg.InTx(tx)) })
}

func incoming(ctx context.Context, name string) string {
	return metadata.ValueFromIncomingContext(ctx, name)[0]
}
