package main

import (
	"cmp"
	"context"
	"math/rand/v2"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/retry"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/dev/testpb"
	"github.com/idempotency/idempotency/internal/wire"
)

// operation is what the clients know of one caller's use of one key.
type operation struct {
	id     opID
	policy policy

	mu      sync.Mutex
	key     string   // empty until the interceptor has made one
	answers []answer // each different final answer
}

// errand is one client's effort to get an operation's answer.
type errand struct {
	op  *operation
	rng *rand.Rand
	// troubled gives most attempts a script, and replay counts them apart.
	troubled, replay bool
	server           int           // for the next attempt
	script           uint64        // for the next attempt, if not zero
	timeout          time.Duration // for each attempt
	// keyed, if set, is given the key just before the next attempt is sent.
	keyed func(key string)
	// moveOn, if set, is called once the next attempt has no need of a lane.
	moveOn   func()
	answered bool
}

type errandKey struct{}

// clients reaches the fleet through both of the library's client interceptors.
type clients struct {
	conns  []*grpc.ClientConn
	chains []grpc.UnaryClientInterceptor
	counts *counts
	gate   throttle
	stop   context.CancelFunc
	// forced is the script of every attempt that goes to a server, or zero.
	forced [fleetSize]atomic.Uint64
}

func newClients(ctx context.Context, slots []*slot, counts *counts) (*clients, error) {
	c := &clients{counts: counts, gate: make(throttle, perTick)}
	ctx, c.stop = context.WithCancel(ctx)
	go c.gate.run(ctx)
	retries := []retry.CallOption{
		retry.WithMax(4), retry.WithBackoff(retry.BackoffExponentialWithJitter(40*time.Millisecond, 0.5)),
		// Only with this is an attempt retried after its own, shorter, deadline.
		retry.WithPerRetryTimeout(patience),
	}
	keyed, stock := idempotency.UnaryClientInterceptor(), retry.UnaryClientInterceptor(retries...)
	c.chains = []grpc.UnaryClientInterceptor{
		idempotency.RetryClientInterceptor(retries...),
		func(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoker grpc.UnaryInvoker, opts ...grpc.CallOption) error {
			return keyed(ctx, method, req, reply, cc, func(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, opts ...grpc.CallOption) error {
				return stock(ctx, method, req, reply, cc, invoker, opts...)
			}, opts...)
		},
	}
	for _, s := range slots {
		conn, err := dial("passthrough:///" + s.addr)
		if err != nil {
			c.close()
			return nil, err
		}
		c.conns = append(c.conns, conn)
	}
	return c, nil
}

func dial(target string, opts ...grpc.DialOption) (*grpc.ClientConn, error) {
	reconnect := grpc.ConnectParams{Backoff: backoff.Config{BaseDelay: lease / 10, Multiplier: 1, MaxDelay: lease / 10}, MinConnectTimeout: patience}
	return grpc.NewClient(target, append(opts, grpc.WithNoProxy(),
		grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithConnectParams(reconnect))...)
}

func (c *clients) close() {
	c.stop()
	for _, conn := range c.conns {
		_ = conn.Close() // It fails only if closed already.
	}
}

// call makes one call, which the interceptors retry. With no key, they make one.
func (c *clients) call(ctx context.Context, e *errand, key string) error {
	ctx = context.WithValue(ctx, errandKey{}, e)
	if key != "" {
		ctx = idempotency.ContextWithKey(ctx, key)
	}
	chain := c.chains[e.rng.IntN(len(c.chains))]
	return chain(ctx, string(e.op.policy), &testpb.Request{Amount: e.op.id.order()}, &testpb.Response{}, c.conns[e.server], c.attempt)
}

// attempt is the invoker beneath the interceptors. It stands for a load
// balancer, and sees the answers that a retry would hide.
func (c *clients) attempt(ctx context.Context, method string, req, reply any, _ *grpc.ClientConn, opts ...grpc.CallOption) error {
	e := ctx.Value(errandKey{}).(*errand)
	c.gate.pass(ctx)
	conn, forced := c.conns[e.server], cmp.Or(e.script, c.forced[e.server].Load())
	e.server, e.script = e.rng.IntN(len(c.conns)), 0
	var number uint64
	if e.troubled && e.rng.IntN(4) > 0 {
		number = e.rng.Uint64()
	}
	s, timeout := scriptOf(cmp.Or(forced, number)), e.timeout
	if s.hangs || s.parks != 0 && s.parks != beforeSave {
		timeout = patience
	}
	if moveOn := e.moveOn; moveOn != nil {
		e.moveOn = nil
		if s.slow() && forced == 0 { // A stall would otherwise start operations without end.
			moveOn()
		} else {
			defer moveOn()
		}
	}

	md, _ := metadata.FromOutgoingContext(ctx)
	e.op.noteKey(md[idempotency.KeyHeader][0])
	if keyed := e.keyed; keyed != nil {
		e.keyed = nil
		keyed(md[idempotency.KeyHeader][0])
	}
	md.Set(callerHeader, e.op.id.caller())
	md.Set(scriptHeader, strconv.FormatUint(cmp.Or(forced, number), 10))
	ctx, cancel := s.departure.context(metadata.NewOutgoingContext(ctx, md), timeout)
	defer cancel()
	var header, trailer metadata.MD
	err := conn.Invoke(ctx, method, req, reply, append(slices.Clip(opts), grpc.Header(&header), grpc.Trailer(&trailer))...)

	if a, final := finalAnswer(ctx, reply.(*testpb.Response), err, trailer); final {
		e.answered = true
		e.op.noteAnswer(a)
	}
	c.count(e, err, header)
	return err
}

func (c *clients) count(e *errand, err error, header metadata.MD) {
	if e.replay {
		c.counts.add(rowReplayCalls, 1)
		return
	}
	c.counts.add(rowCalls, 1)
	switch {
	case len(header[wire.ReplayedHeader]) > 0:
		c.counts.add(rowReplayed, 1)
	case idempotency.Reason(err) != "":
		c.counts.add(rowRefused, 1)
	}
	if idempotency.Reason(err) == idempotency.ReasonOverloaded {
		c.counts.add(rowOverloaded, 1)
	}
}

func (d departure) context(ctx context.Context, timeout time.Duration) (context.Context, context.CancelFunc) {
	if d == timesOut {
		timeout = leaveAfter
	}
	ctx, cancel := context.WithTimeout(ctx, timeout)
	if d == cancels {
		time.AfterFunc(leaveAfter, cancel)
	}
	return ctx, cancel
}

// finalAnswer is what a client may rely on: a response, or an error that the
// server says not to retry. That takes in refusals such as KEY_REUSED, which no
// call here has earned.
func finalAnswer(ctx context.Context, resp *testpb.Response, err error, trailer metadata.MD) (answer, bool) {
	if err == nil {
		return answer{codes.OK, resp.GetReceipt()}, true
	}
	st := status.Convert(err)
	if ctx.Err() != nil && (st.Code() == codes.Canceled || st.Code() == codes.DeadlineExceeded) {
		return answer{}, false // The client's own, whatever trailer came at the same moment.
	}
	return answer{st.Code(), st.Message()}, wire.IsFinal(trailer, err)
}

func (op *operation) noteKey(key string) {
	op.mu.Lock()
	defer op.mu.Unlock()
	if op.key == "" {
		op.key = key
	}
}

// progress is for use while the operation is under way.
func (op *operation) progress() (key string, answered bool) {
	op.mu.Lock()
	defer op.mu.Unlock()
	return op.key, len(op.answers) > 0
}

func (op *operation) noteAnswer(a answer) {
	op.mu.Lock()
	defer op.mu.Unlock()
	if !slices.Contains(op.answers, a) {
		op.answers = append(op.answers, a)
	}
}
