package main

import (
	"context"
	"encoding/binary"
	"errors"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/dev/testpb"
	"github.com/idempotency/idempotency/internal/purpose"
	"github.com/idempotency/idempotency/store"
)

// recorder stands outside a server's guard and writes down the evidence for
// check 3. Most processes are killed sooner or later, so a death alone must not
// excuse an unknown key: the recorder also notes when a call stops holding one.
type recorder struct {
	process processID
	ledger  ledger
	guard   *idempotency.Guard
	serial  atomic.Uint32

	mu       sync.Mutex
	returned []*visit // calls whose last write may still be pending
	closing  bool
}

// visit is one attempt's stay in a server, or in a step. Only the call's goroutine changes it.
type visit struct {
	op     opID
	call   callID
	script script
	caller context.Context

	mayHold   bool            // it has sent a claim, and not found an answer there
	ambiguous bool            // by the handler's own account
	failedIn  context.Context // the handler's, if it failed other than as NotExecuted
}

type visitKey struct{}

func visitFrom(ctx context.Context) *visit {
	v, _ := ctx.Value(visitKey{}).(*visit)
	return v
}

func (v *visit) entry(kind entryKind) entry { return entry{Op: v.op, Kind: kind, Call: v.call} }

// endedAmbiguously is for after the guard has returned, since the handler's
// context can end between the handler's last look at it and the guard's.
func (v *visit) endedAmbiguously() bool {
	if v.ambiguous || v.failedIn == nil {
		return v.ambiguous
	}
	deadline, ok := v.failedIn.Deadline()
	// A context that lasted until its handler returned has no cause of its own.
	return !errors.Is(context.Cause(v.failedIn), context.Canceled) || ok && time.Until(deadline) <= 0
}

func (w *recorder) intercept(ctx context.Context, req any, info *grpc.UnaryServerInfo, next grpc.UnaryHandler) (resp any, err error) {
	caller, badCaller := numberIn(ctx, callerHeader)
	number, badScript := numberIn(ctx, scriptHeader)
	if err := errors.Join(badCaller, badScript); err != nil {
		return nil, status.Error(codes.InvalidArgument, err.Error())
	}
	v := &visit{
		op: opOf(req.(*testpb.Request).GetAmount(), caller), call: w.newCall(),
		script: scriptOf(number), caller: ctx,
	}
	if policy(info.FullMethod) == asLeg {
		v.op = legOf(opID(caller), req.(*testpb.Request).GetRequestId())
	}
	defer func() {
		switch p := recover().(type) {
		case nil:
		case scriptedPanic:
			err = status.Error(codes.Internal, "the handler panicked")
		default:
			panic(p)
		}
		if idempotency.Reason(err) == idempotency.ReasonOverloaded {
			must(w.ledger.append(v.entry(shed)))
		}
		w.noteEnd(v)
	}()
	return next(context.WithValue(ctx, visitKey{}, v), req)
}

func (w *recorder) newCall() callID { return callID{w.process, w.serial.Add(1)} }

func numberIn(ctx context.Context, header string) (uint64, error) {
	values := metadata.ValueFromIncomingContext(ctx, header)
	if len(values) != 1 {
		return 0, errors.New("the call needs one " + header + " header")
	}
	return strconv.ParseUint(values[0], 10, 64)
}

// noteEnd records how a call or a step has ended, and that those which have
// returned hold nothing, if the guard has no writes pending. Otherwise a later call does.
func (w *recorder) noteEnd(v *visit) {
	if v.endedAmbiguously() {
		must(w.ledger.append(v.entry(doubted)))
	}
	var free []*visit
	w.mu.Lock()
	if v.mayHold {
		w.returned = append(w.returned, v)
	}
	if s := w.guard.Stats(); !w.closing && s.Saving+s.PendingSaves == 0 {
		free, w.returned = w.returned, nil
	}
	w.mu.Unlock()
	for _, v := range free {
		must(w.ledger.append(v.entry(letGo)))
	}
}

// shutDown keeps the writes that Close gives up from passing for finished.
func (w *recorder) shutDown(ctx context.Context, srv *grpc.Server) error {
	w.mu.Lock()
	w.closing = true
	w.mu.Unlock()
	return w.guard.Shutdown(ctx, srv)
}

// recordedStore records whose each claim is, before it can reach the store.
type recordedStore struct {
	store.Store
	ledger ledger
}

func (s recordedStore) Put(ctx context.Context, id store.ID, old store.Version, next store.Record) (store.Record, error) {
	v := visitFrom(ctx)
	if v != nil && next.State == store.Done {
		v.reach(s.ledger, beforeSave)
	}
	if v == nil || next.Lease <= 0 || !purpose.Of(old, next).Acquires() {
		return s.Store.Put(ctx, id, old, next)
	}
	e := v.entry(claimed)
	e.Owner, e.Replaces = ownerOf(next.Version), ownerOf(old)
	must(s.ledger.append(e))
	rec, err := s.Store.Put(ctx, id, old, next)
	v.mayHold = v.mayHold || err != nil || rec.State != store.Done
	return rec, err
}

func ownerOf(v store.Version) ownerID { return ownerID(binary.LittleEndian.Uint64(v.Owner[:])) }
