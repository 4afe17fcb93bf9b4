package rig

import (
	"context"
	"fmt"
	"io"

	"google.golang.org/grpc"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/dev/testpb"
)

// WatchMethod is the method that streams its responses.
const WatchMethod = testpb.Bank_Watch_FullMethodName

// Feed is the server's side of Watch.
type Feed = grpc.ServerStreamingServer[testpb.Response]

type feedService struct {
	testpb.UnimplementedBankServer
	handle func(*testpb.Request, Feed) error
}

func (s feedService) Watch(req *testpb.Request, out Feed) error { return s.handle(req, out) }

// ServeFeed gives Watch a handler, which is told the number of its run.
func (r *Service) ServeFeed(handle func(run int64, out Feed) error) {
	r.Register = func(srv *grpc.Server) {
		testpb.RegisterBankServer(srv, feedService{handle: func(req *testpb.Request, out Feed) error {
			if req.GetAccount() != "alice" {
				r.T.Errorf("the handler got the request %v", req)
			}
			return handle(r.Runs.Add(1), out)
		}})
	}
}

// SendRows sends "run.0", "run.1" and so on in one message, which it reuses.
func SendRows(out Feed, run int64, n, size int) error {
	row := &testpb.Response{Payload: make([]byte, size)}
	for i := range n {
		row.Receipt = fmt.Sprint(run, ".", i)
		if err := out.Send(row); err != nil {
			return err
		}
	}
	return nil
}

// RowsOf returns the receipts of the first n messages that SendRows sends in a run.
func RowsOf(run, n int) (rows []string) {
	for i := range n {
		rows = append(rows, fmt.Sprint(run, ".", i))
	}
	return rows
}

// TwoRows is a handler for ServeFeed that sends two messages.
func TwoRows(run int64, out Feed) error { return SendRows(out, run, 2, 0) }

// GuardWatch guards Watch, with the given options.
func GuardWatch(opts ...idempotency.Option) idempotency.Option {
	return idempotency.ForMethod(WatchMethod, opts...)
}

// Open starts a call of Watch.
func (c Caller) Open(ctx context.Context, req *testpb.Request) grpc.ServerStreamingClient[testpb.Response] {
	return Must(testpb.NewBankClient(c.Conn).Watch(ctx, req))
}

// Watch sends the usual request to Watch, and reads the stream to its end.
func (c Caller) Watch(keys ...string) StreamResult {
	return c.Read(c.Open(WithKeys(c.T.Context(), keys...), UsualRequest()))
}

// Read reads a stream to its end.
func (c Caller) Read(in grpc.ServerStreamingClient[testpb.Response]) StreamResult {
	s := StreamResult{Result: Result{T: c.T}}
	row, err := in.Recv()
	for ; err == nil; row, err = in.Recv() {
		s.Rows = append(s.Rows, row.GetReceipt())
	}
	if err != io.EOF { //nolint:errorlint // Callers compare it so.
		s.Err = err
	}
	s.Header, _ = in.Header()
	s.Trailer = in.Trailer()
	return s
}

// StreamResult is a Result, with the receipts of its messages.
type StreamResult struct {
	Result
	Rows []string
}

// WantRows checks for exactly n messages of the given run.
func (s StreamResult) WantRows(run, n int) Result {
	s.T.Helper()
	WantEqual(s.T, fmt.Sprint("the messages before ", s.Err), s.Rows, RowsOf(run, n))
	return s.Result
}
