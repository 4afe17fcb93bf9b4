package main

import (
	"context"
	"encoding/binary"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"time"

	"github.com/google/uuid"
	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/retry"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/dev/testpb"
	"github.com/idempotency/idempotency/internal/wait"
)

const (
	// A new call and a repeat of an old one start at this interval, while fewer
	// than maxLossCalls of each are under way.
	lossInterval = time.Millisecond
	maxLossCalls = 300
)

var errReplyDropped = status.Error(codes.Unavailable, "the reply was dropped")

// isSlow reports a call whose handler runs for long enough to span a loss.
func (id opID) isSlow() bool { return id%50 == 49 || id.hasSlowStep() }

// lossCall is one key of a loss round. Its exported fields go to another process.
type lossCall struct {
	// Expired says that the key is dated a TTL ago. If it is lost, its steps count as expired.
	Expired bool

	Op  opID
	Key string

	dated   bool   // the client generated the key
	mustRun bool   // it began after the last loss
	receipt string // the first that a server gave
	err     error  // how the first call ended
}

// mustFinish reports a call that retries alone must bring to its answer.
func (c *lossCall) mustFinish() bool { return c.Op.hasSteps() && !hasNoReconciler(c.Op) && !c.Expired }

// lossClient reaches every server through the library's retrying interceptor.
type lossClient struct {
	conns []*grpc.ClientConn
}

func newLossClient(addrs []string) (*lossClient, error) {
	c := &lossClient{}
	reconnect := grpc.ConnectParams{Backoff: backoff.Config{BaseDelay: phase / 20, Multiplier: 1, MaxDelay: phase / 20}, MinConnectTimeout: patience}
	for _, addr := range addrs {
		conn, err := grpc.NewClient("passthrough:///"+addr, grpc.WithNoProxy(),
			grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithConnectParams(reconnect))
		if err != nil {
			c.close()
			return nil, err
		}
		c.conns = append(c.conns, conn)
	}
	return c, nil
}

func (c *lossClient) close() {
	for _, conn := range c.conns {
		_ = conn.Close() // It fails only if closed already.
	}
}

var (
	tryOnce   = idempotency.RetryClientInterceptor(retry.WithMax(1))
	tryOften  = idempotency.RetryClientInterceptor(retry.WithMax(1000), retry.WithBackoff(retry.BackoffLinear(phase/6)))
	keepReply = func(string) error { return nil }
)

// send is a load balancer: each attempt goes to any server. onReply sees each
// receipt, and may drop it.
func (c *lossClient) send(onReply func(receipt string) error) grpc.UnaryInvoker {
	return func(ctx context.Context, method string, req, reply any, _ *grpc.ClientConn, opts ...grpc.CallOption) error {
		if err := c.conns[rand.N(len(c.conns))].Invoke(ctx, method, req, reply, opts...); err != nil {
			return err
		}
		return onReply(reply.(*testpb.Response).GetReceipt())
	}
}

// charge makes a call. With no key, the interceptor generates one.
func (c *lossClient) charge(ctx context.Context, op opID, key string, via grpc.UnaryClientInterceptor, send grpc.UnaryInvoker) (string, error) {
	if key != "" {
		ctx = idempotency.ContextWithKey(ctx, key)
	}
	var resp testpb.Response
	err := via(ctx, op.lossMethod(), &testpb.Request{Amount: int64(op)}, &resp, c.conns[0], send)
	return resp.GetReceipt(), err
}

// lossLoad is new calls with every kind of key, and repeats of earlier ones.
type lossLoad struct {
	*lossClient
	onlyDated bool // other keys are not repeated

	ctx             context.Context
	cancel, stopNew context.CancelFunc
	work            sync.WaitGroup

	// dropping keeps some calls retrying. mustRun says that the last loss is over.
	dropping, mustRun atomic.Bool

	mu    sync.Mutex
	calls []*lossCall
}

func startLossLoad(ctx context.Context, addrs []string, onlyDated bool) (*lossLoad, error) {
	client, err := newLossClient(addrs)
	if err != nil {
		return nil, err
	}
	l := &lossLoad{lossClient: client, onlyDated: onlyDated}
	l.ctx, l.cancel = context.WithCancel(ctx)
	starting, stopNew := context.WithCancel(l.ctx)
	l.stopNew = stopNew
	for _, start := range []func(){l.first, l.repeat} {
		l.work.Go(func() {
			for room := make(chan struct{}, maxLossCalls); wait.Sleep(starting, lossInterval) == nil; {
				select {
				case room <- struct{}{}:
					l.work.Go(func() { start(); <-room })
				default:
				}
			}
		})
	}
	return l, nil
}

// stop waits for the calls under way, unless told to abandon them.
func (l *lossLoad) stop(abandon bool) []*lossCall {
	l.stopNew()
	if abandon {
		l.cancel()
	}
	l.work.Wait()
	l.cancel()
	l.close()
	return l.calls
}

func (l *lossLoad) add(dated, mustRun bool) *lossCall {
	l.mu.Lock()
	defer l.mu.Unlock()
	c := &lossCall{Op: opID(len(l.calls)), dated: dated, mustRun: mustRun}
	l.calls = append(l.calls, c)
	return c
}

// first makes a new call, with one of five kinds of key.
func (l *lossLoad) first() {
	kind := rand.N(5)
	c := l.add(kind != 0, l.mustRun.Load())
	send := l.send(func(receipt string) error {
		if c.receipt == "" {
			c.receipt = receipt
		}
		if kind == 1 && l.dropping.Load() {
			return errReplyDropped
		}
		return nil
	})
	noting := func(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, opts ...grpc.CallOption) error {
		md, _ := metadata.FromOutgoingContext(ctx)
		l.mu.Lock()
		c.Key = md[idempotency.KeyHeader][0]
		l.mu.Unlock()
		return send(ctx, method, req, reply, cc, opts...)
	}

	// Whatever goes wrong here shows in the ledger, or in the last retry.
	switch {
	case kind == 0 && l.onlyDated && !c.mustRun:
		_, c.err = l.charge(l.ctx, c.Op, "order-"+uuid.NewString(), tryOnce, noting)
	case kind == 0:
		_, c.err = l.charge(l.ctx, c.Op, "order-"+uuid.NewString(), tryOften, noting)
	case kind == 2:
		if _, err := l.charge(l.ctx, c.Op, "", tryOnce, noting); err != nil {
			key, _ := idempotency.KeyFromError(err)
			_, c.err = l.charge(l.ctx, c.Op, key, tryOften, noting)
		}
	case kind >= 3 && !c.mustRun:
		// The first attempt of a client whose clock is a TTL behind, or half of one ahead. A date
		// in the future counts as that far in the past, so a whole TTL ahead would expire too.
		c.Expired = kind == 3
		key := l.skewedKey(map[bool]time.Duration{true: -24 * time.Hour, false: 12 * time.Hour}[c.Expired])
		ctx := metadata.AppendToOutgoingContext(l.ctx, idempotency.KeyHeader, key)
		c.err = noting(ctx, c.Op.lossMethod(), &testpb.Request{Amount: int64(c.Op)}, &testpb.Response{}, nil)
	default:
		_, c.err = l.charge(l.ctx, c.Op, "", tryOften, noting)
	}
}

// skewedKey returns a generated key with its date moved.
func (l *lossLoad) skewedKey(by time.Duration) string {
	_, err := l.charge(l.ctx, 0, "", tryOnce, func(context.Context, string, any, any, *grpc.ClientConn, ...grpc.CallOption) error {
		return errReplyDropped
	})
	key, _ := idempotency.KeyFromError(err)
	id := uuid.MustParse(key)
	binary.BigEndian.PutUint64(id[:], binary.BigEndian.Uint64(id[:])+uint64(by.Milliseconds()<<16))
	return id.String()
}

// repeat sends an earlier key again, from before the last loss, as a duplicate would.
func (l *lossLoad) repeat() {
	var op opID
	var key string
	l.mu.Lock()
	if len(l.calls) > 0 {
		if c := l.calls[rand.N(len(l.calls))]; !c.mustRun && (c.dated || !l.onlyDated) {
			op, key = c.Op, c.Key
		}
	}
	l.mu.Unlock()
	if key != "" {
		_, _ = l.charge(l.ctx, op, key, tryOnce, l.send(keepReply)) // A second run shows in the ledger.
	}
}

// awaitNewKeys returns once each server has run a row of new keys, long enough
// to reach every master.
func (l *lossLoad) awaitNewKeys(ctx context.Context) error {
	var probes sync.WaitGroup
	for _, conn := range l.conns {
		one := &lossClient{conns: []*grpc.ClientConn{conn}}
		probes.Go(func() {
			for row := 0; row < 20 && ctx.Err() == nil; row++ {
				c := l.add(true, false)
				if c.Op.isSlow() {
					continue
				}
				if _, err := one.charge(ctx, c.Op, "", tryOnce, one.send(keepReply)); err != nil {
					row = -1
					_ = wait.Sleep(ctx, phase/60)
				}
			}
		})
	}
	probes.Wait()
	return context.Cause(ctx)
}
