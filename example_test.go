package idempotency_test

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"log"
	"log/slog"
	"net"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"

	"github.com/idempotency/idempotency"
	pb "github.com/idempotency/idempotency/internal/dev/testpb"
	"github.com/idempotency/idempotency/store/memstore"
)

// payments numbers its receipts by the handler's runs. Its first charge fails
// with firstErr, if that is set.
type payments struct {
	pb.UnimplementedBankServer
	pb.UnimplementedAnnotatedServer
	firstErr error
	runs     int
}

func (p *payments) Charge(context.Context, *pb.Request) (*pb.Response, error) {
	if p.runs++; p.runs == 1 && p.firstErr != nil {
		return nil, p.firstErr
	}
	return &pb.Response{Receipt: fmt.Sprint("receipt-", p.runs)}, nil
}

func (p *payments) Rerun(ctx context.Context, req *pb.Request) (*pb.Response, error) {
	return p.Charge(ctx, req)
}

// servePayments starts a guarded server, and a client that retries.
func servePayments(p *payments, opts ...idempotency.Option) (conn *grpc.ClientConn, guard *idempotency.Guard, stop func()) {
	opts = append(opts, idempotency.WithLogger(slog.New(slog.DiscardHandler)))
	guard = must(idempotency.New(memstore.New(), idempotency.SharedScope, opts...))
	srv := grpc.NewServer(grpc.ChainUnaryInterceptor(guard.UnaryServerInterceptor()))
	pb.RegisterBankServer(srv, p)
	pb.RegisterAnnotatedServer(srv, p)
	lis := must(net.Listen("tcp", "127.0.0.1:0"))
	go func() { _ = srv.Serve(lis) }()
	conn = must(grpc.NewClient(lis.Addr().String(), grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithChainUnaryInterceptor(idempotency.RetryClientInterceptor())))
	return conn, guard, func() { _ = conn.Close(); srv.GracefulStop() }
}

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

// printCharge makes a charge and prints its receipt, or why it was refused.
func printCharge(conn *grpc.ClientConn, key string, cents int64) {
	resp, err := pb.NewBankClient(conn).Charge(idempotency.ContextWithKey(context.Background(), key), &pb.Request{Amount: cents})
	if err != nil {
		fmt.Println(status.Code(err), idempotency.Reason(err))
		return
	}
	fmt.Println(resp.Receipt)
}

func Example() {
	conn, _, stop := servePayments(&payments{})
	defer stop()

	printCharge(conn, "order-17", 4200)
	printCharge(conn, "order-17", 4200)
	printCharge(conn, "order-17", 9999)
	printCharge(conn, "order-18", 4200)
	// Output:
	// receipt-1
	// receipt-1
	// InvalidArgument KEY_REUSED
	// receipt-2
}

// The client retries by itself, and the handler runs again.
func ExampleNotExecuted() {
	conn, _, stop := servePayments(&payments{
		firstErr: idempotency.NotExecuted(status.Error(codes.Unavailable, "the bank is unreachable")),
	})
	defer stop()

	printCharge(conn, "order-17", 4200)
	// Output: receipt-2
}

var errBankTimeout = errors.New("the bank did not reply")

func ExampleWithReconcile() {
	askBank := func(context.Context, *pb.Request) (idempotency.Verdict, error) {
		return idempotency.Succeeded(&pb.Response{Receipt: "found-at-the-bank"}), nil
	}
	conn, _, stop := servePayments(&payments{firstErr: idempotency.OutcomeUnknown(errBankTimeout)},
		idempotency.ForMethod(pb.Bank_Charge_FullMethodName, idempotency.WithReconcile(askBank)))
	defer stop()

	printCharge(conn, "order-17", 4200)
	printCharge(conn, "order-17", 4200)
	// Output:
	// Unknown OUTCOME_UNKNOWN
	// found-at-the-bank
}

// A job that runs every minute or so settles the keys that nobody retries.
func ExampleGuard_Settle() {
	conn, guard, stop := servePayments(&payments{firstErr: idempotency.OutcomeUnknown(errBankTimeout)})
	defer stop()
	printCharge(conn, "order-17", 4200)

	ctx := context.Background()
	for entry, err := range guard.UnknownKeys(ctx) {
		if err == nil {
			// Here the job would ask the bank about entry.ID.
			err = guard.Settle(ctx, entry, idempotency.Succeeded(&pb.Response{Receipt: "found-at-the-bank"}))
		}
		if err != nil {
			log.Print(err)
		}
	}

	printCharge(conn, "order-17", 4200)
	// Output:
	// Unknown OUTCOME_UNKNOWN
	// found-at-the-bank
}

// The key of a failed call resumes it.
func ExampleKeyFromError() {
	conn, _, stop := servePayments(&payments{firstErr: idempotency.OutcomeUnknown(errBankTimeout)}, idempotency.WithRerun())
	defer stop()

	_, err := pb.NewBankClient(conn).Charge(context.Background(), &pb.Request{Amount: 4200})
	if key, ok := idempotency.KeyFromError(err); ok {
		printCharge(conn, key, 4200)
	}
	// Output: receipt-2
}

// Rerun has reject_duplicates in its .proto file.
func Example_policyInTheSchema() {
	conn, _, stop := servePayments(&payments{})
	defer stop()

	ctx := idempotency.ContextWithKey(context.Background(), "order-17")
	for range 2 {
		resp, err := pb.NewAnnotatedClient(conn).Rerun(ctx, &pb.Request{Amount: 4200})
		fmt.Printf("%q %s\n", resp.GetReceipt(), status.Code(err))
	}
	// Output:
	// "receipt-1" OK
	// "" AlreadyExists
}

func ExampleWithKeyFunc() {
	onePerAmount := func(_ context.Context, req *pb.Request) (string, error) {
		return idempotency.Key("amount", fmt.Sprint(req.Amount)), nil
	}
	conn, _, stop := servePayments(&payments{},
		idempotency.ForMethod(pb.Bank_Charge_FullMethodName, idempotency.WithKeyFunc(onePerAmount)))
	defer stop()

	printCharge(conn, "one", 4200)
	printCharge(conn, "another", 4200)
	// Output:
	// receipt-1
	// receipt-1
}

func ExampleWithObserver() {
	conn, _, stop := servePayments(&payments{}, idempotency.WithObserver(func(_ context.Context, e idempotency.Event) {
		fmt.Println(e.Key, e.Decision)
	}))
	defer stop()

	printCharge(conn, "order-17", 4200)
	printCharge(conn, "order-17", 4200)
	// Output:
	// order-17 executed
	// receipt-1
	// order-17 replayed
	// receipt-1
}

func ExampleWithEncryption() {
	key := make([]byte, 32) // in a service, from its secret store
	_, _ = rand.Read(key)
	conn, _, stop := servePayments(&payments{}, idempotency.WithEncryption(key))
	defer stop()

	printCharge(conn, "order-17", 4200)
	printCharge(conn, "order-17", 4200)
	// Output:
	// receipt-1
	// receipt-1
}

func ExampleKey() {
	fmt.Println(idempotency.Key("charge", "user123", "1715623400"))
	fmt.Println(idempotency.Key("a:b", "c"), idempotency.Key("a", "b:c"))
	// Output:
	// charge:user123:1715623400
	// a%3Ab:c a:b%3Ac
}
