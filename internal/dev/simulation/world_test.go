package simulation

import (
	"context"
	"encoding/hex"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing/synctest"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/store"
)

const (
	scope = "shared"
	key   = "order-1"
	// longestRun is more than any run of a handler takes.
	longestRun = ttl / 2
)

// flaws are deliberate faults of the store, which show that the simulation can fail.
type flaws struct {
	txSurvivesFailure, lossUnnoticed bool
	// errorUnrecorded makes a renewal keep the claim's old data, so that a call's error is not
	// stored before its undos.
	errorUnrecorded  bool
	scanFindsNothing bool
}

// world is where one scenario is played, inside one synctest bubble.
type world struct {
	scenario
	flaws      flaws
	keyed      bool
	began      time.Time
	db         *database
	bank       bank
	console    *idempotency.Guard // an operator's, which no fault reaches
	downstream func() *idempotency.Guard
	running    sync.WaitGroup // calls, and the branches that they have left behind

	mu      sync.Mutex
	servers [serverCount]*server
	guards  []*idempotency.Guard
	runs    []*run
	id      store.ID // of the call, once its handler has run
	seen    []observation
	log     []string
	// troubled says that something has broken, so that a key may be unknown.
	troubled bool
	// exception is the first reason for which a key may change what the call sees.
	exception string
}

// request is one call at its server.
type request struct {
	world   *world
	server  *server
	arrived time.Time
	leaves  bool // its caller may not wait for the reply
	// finishOutside ends the transaction that was opened around the guard, if any.
	finishOutside func(commit bool) bool
}

// observation is a reply that a caller has got, or that a function has got from Step.
type observation struct {
	function string
	reply
	period
	request    *request
	declined   bool // a step's error is errDeclined
	retryable  bool // the function's policy lists the code
	savedLater bool // its policy lets it reply while its answer is being saved
	excepted   bool // the world had an exception by then
}

func newWorld(s scenario, f flaws, keyed bool) *world {
	w := &world{scenario: s, flaws: f, keyed: keyed, began: time.Now(), db: newDatabase()}
	w.bank.tries, w.bank.receipts = map[string]int{}, map[string]int{}
	w.downstream = sync.OnceValue(func() *idempotency.Guard {
		w.mu.Lock()
		defer w.mu.Unlock()
		return w.addGuard(newDatabase(), idempotency.WithRetryableCodes(codes.ResourceExhausted))
	})
	return w
}

// addGuard needs w.mu.
func (w *world) addGuard(st store.Store, opts ...idempotency.Option) *idempotency.Guard {
	if w.resumed {
		opts = append(opts, idempotency.WithEncryption(make([]byte, 32)))
	}
	g := newGuard(st, opts...)
	w.guards = append(w.guards, g)
	return g
}

func (w *world) methodPolicy(s *server) idempotency.Option {
	opts := append(w.handler.policy.options(w), idempotency.WithTTL(ttl))
	if w.resumed && s != nil { // The console resumes nothing.
		opts = append(opts, w.resumeOn(s), idempotency.WithTTL(orderTTL))
	}
	return idempotency.ForMethod(w.transport.method, opts...)
}

// server returns the live server with that number, which it may have to start.
func (w *world) server(n int) *server {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.servers[n] == nil || w.servers[n].dead() {
		s := &server{database: w.db, world: w}
		s.guard, w.servers[n] = w.addGuard(s, w.methodPolicy(s)), s
	}
	return w.servers[n]
}

// playEvents calls check between each two events, and once all is quiet.
func (w *world) playEvents(check func()) {
	w.mu.Lock()
	w.console = w.addGuard(w.db, w.methodPolicy(nil))
	w.mu.Unlock()
	w.logf("%v", w.first)
	w.first.start(w)
	time.Sleep(tick / 4)
	for _, e := range w.events {
		// The microsecond keeps an event from coinciding with the work of earlier ones.
		time.Sleep(e.after + time.Microsecond)
		synctest.Wait()
		check()
		w.logf("%v", e.event)
		e.start(w)
	}
	w.awaitQuiet()
	check()
}

// awaitQuiet waits until calls have returned, outages are over and leases have lapsed.
func (w *world) awaitQuiet() {
	w.running.Wait()
	time.Sleep(6 * lease)
	synctest.Wait()
}

// close leaves no goroutine behind.
func (w *world) close() {
	w.running.Wait()
	w.mu.Lock()
	guards := w.guards
	w.mu.Unlock()
	for _, g := range guards {
		closeNow(g)
	}
	time.Sleep(lease + slowness)
}

// call sends the request, and notes the reply unless its server dies first.
func (w *world) call(c call) (got reply) {
	// After its TTL, a key with no date is new, and nothing more is promised.
	if at := w.answeredAt(); !w.dated && !at.IsZero() && time.Since(at) > ttl-longestRun {
		return reply{final: true}
	}
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	if c.patience > 0 {
		w.noteTrouble()
		if c.deadline {
			ctx, cancel = context.WithTimeout(ctx, c.patience+tick/2)
			defer cancel()
		} else {
			defer time.AfterFunc(c.patience+tick/2, cancel).Stop()
		}
	}

	req := &request{world: w, server: w.server(c.server), arrived: time.Now(), leaves: c.patience > 0}
	got = w.serve(ctx, req)
	p := w.handler.policy
	w.noteReply(observation{
		function: handlerName, reply: got, retryable: p.retryable && got.code == codes.ResourceExhausted,
		request: req, period: period{req.arrived, time.Now()}, savedLater: p.recovery == "" && !w.transport.waitsForSave,
	})
	if c.exits {
		req.server.kill()
	}
	return got
}

// serve is the code around the guard. It recovers, and ends a transaction that it has opened.
func (w *world) serve(ctx context.Context, req *request) (got reply) {
	defer func() {
		if p := recover(); p != nil {
			got = reply{code: codes.Internal, text: recovered(p).Error()}
		}
		if req.finishOutside != nil && !req.finishOutside(got.code == codes.OK) && got.code == codes.OK {
			got = reply{code: codes.Unavailable, text: "the commit failed"}
		}
	}()
	header := metadata.MD{}
	if w.keyed {
		header.Set(idempotency.KeyHeader, key)
		if w.dated {
			header.Set(ageHeader, strconv.FormatInt(time.Since(w.began).Milliseconds(), 10))
		}
	}
	return w.transport.call(ctx, req.server.guard, header, func(ctx context.Context) (string, *failure) {
		return w.handler.call(ctx, place{run: &run{request: req, function: handlerName, response: w.transport.response}})
	})
}

func (w *world) unknownKeys() (list []idempotency.Entry) {
	for e, err := range w.console.UnknownKeys(context.Background()) {
		list = append(list, must(e, err))
	}
	slices.SortFunc(list, func(a, b idempotency.Entry) int { return strings.Compare(b.Step, a.Step) }) // steps first
	return list
}

// answeredAt is when the store first had the call's answer, or zero.
func (w *world) answeredAt() time.Time {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.db.answeredAt(w.id)
}

func (w *world) runsOf(function string) []*run {
	w.mu.Lock()
	defer w.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(w.runs), func(r *run) bool { return r.function != function })
}

func (w *world) noteRun(ctx context.Context, r *run) {
	call, keyed := idempotency.FromContext(ctx)
	w.logf("%s runs, as attempt %d", r.function, call.Attempt)
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.runs = append(w.runs, r); keyed && r.outer == nil {
		w.id = store.ID(must(hex.DecodeString(call.ID)))
	}
	w.springTraps(r)
}

// noteReturn notes the ways of ending that may leave a key unknown, or be overruled.
func (w *world) noteReturn(ctx context.Context, r *run, failed *failure) {
	w.logf("%s returns %q, %v", r.function, r.result(), failed.cause())
	if failed != nil && failed.kind == unansweredStep {
		r.passedUp.Store(true)
		r.stopped.Store(true)
	}
	// The guard cannot tell what a function has done beside a step that stopped it.
	stopped := r.stopped.Load()
	// Only a fault, which has been noted already, is a reason to cancel a step.
	cancelledStep := r.outer != nil && ctx.Err() != nil
	broke := failed != nil && failed.kind == broken && !cancelledStep
	if broke || stopped && (r.policy.recovery != rerun || r.policy.maxRuns > 0) {
		w.noteTrouble()
	}
	if r.outer != nil && (broke || stopped) {
		w.noteException("a step has no known outcome")
	}
	if failed != nil && r.completed.Load() {
		w.noteTrouble()
		w.noteException("a function fails after Complete")
	}
}

func (w *world) noteReply(o observation) {
	if o.request.server.dead() {
		return
	}
	w.logf("%s gives %v %q%s", o.function, o.code, o.text, when(o.final, " as its answer"))
	w.mu.Lock()
	defer w.mu.Unlock()
	o.excepted = w.exception != ""
	w.seen = append(w.seen, o)
}

func (w *world) noteTrouble() {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.troubled = true
}

func (w *world) noteException(why string) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.exception == "" {
		w.exception = why
	}
}

func (w *world) logf(format string, args ...any) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.log = append(w.log, fmt.Sprintf("%12v  ", time.Since(w.began).Round(tick/10))+fmt.Sprintf(format, args...))
}

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}
