package simulation

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/idempotency/idempotency"
)

// failure is an error, with what the program knows about it. The guard gets only the error.
type failure struct {
	error
	kind failureKind
}

type failureKind int

const (
	definite        failureKind = iota
	nothingHappened             // NotExecuted, or a retryable code
	broken
	unansweredStep // a step's error that is not its answer
)

// cause may be called on nil.
func (f *failure) cause() error {
	if f == nil {
		return nil
	}
	return f.error
}

// isDefinite knows only the codes that programs use.
func isDefinite(code codes.Code) bool {
	return code == codes.FailedPrecondition || code == codes.ResourceExhausted
}

var errPanic = errors.New("the program panics")

// recovered passes on any panic but a program's.
func recovered(p any) error {
	if p != any(errPanic) {
		panic(p)
	}
	return errPanic
}

// run is one run of a function.
type run struct {
	*request
	outer     *run // nil for the handler
	function  string
	policy    policy // with the retryable code that it inherits
	oneAction bool
	response  func(result string) any
	undoes    string // the result that an undo has been given

	completed atomic.Bool // it has called Complete
	acted     atomic.Bool // it has had an effect outside its steps
	passedUp  atomic.Bool // it has returned the error of a step with no answer
	stopped   atomic.Bool // that, or something has been refused in it or in one of its steps
	calling   atomic.Bool // a downstream call is under way
	rejected  atomic.Bool // the bank refuses it and its steps

	mu         sync.Mutex
	results    []string
	unanswered map[string]bool // its steps that did nothing, and have not had an answer since
}

// place is where in a run a statement is.
type place struct {
	*run
	item string // the indexes of the loops around it
	// instead is the steps whose failure has led here.
	instead []string
}

func (in place) name(name string) string { return name + in.item }

func (r *run) mayAct() bool {
	return !r.server.dead() && !r.rejected.Load() && (r.outer == nil || r.outer.mayAct())
}

// inside reports whether r is a step of that function, at any depth.
func (r *run) inside(function string) bool {
	return r.outer != nil && (r.outer.function == function || r.outer.inside(function))
}

func (r *run) yield(result string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.results = append(r.results, strings.Fields(result)...)
}

// result is sorted, since branches end in any order.
func (r *run) result() string {
	r.mu.Lock()
	defer r.mu.Unlock()
	return strings.Join(slices.Sorted(slices.Values(r.results)), " ")
}

func (r *run) rateLimitKind() failureKind {
	if r.policy.retryable {
		return nothingHappened
	}
	return definite
}

// fail makes the error of an outcome that ends a function.
func (r *run) fail(name string, o outcome) *failure {
	message := r.world.bank.newReceipt(name + " failure")
	switch o {
	case declined:
		return &failure{idempotency.Permanent(fmt.Errorf("%s: %w", message, errDeclined)), definite}
	case notExecuted:
		return &failure{idempotency.NotExecuted(status.Error(codes.Unavailable, message)), nothingHappened}
	case rateLimited:
		return &failure{status.Error(codes.ResourceExhausted, message), r.rateLimitKind()}
	case plainError:
		return &failure{errors.New(message), broken}
	case doubted:
		return &failure{idempotency.OutcomeUnknown(errors.New(message)), broken}
	case panics:
		r.world.noteTrouble()
		r.world.noteException("a panic")
		panic(errPanic)
	default:
		return &failure{status.Error(codes.Unavailable, message), broken}
	}
}

// call runs the function. in has a run that lacks only what f gives it.
func (f function) call(ctx context.Context, in place) (string, *failure) {
	in.policy, in.oneAction, in.unanswered = f.policy, f.hasOneAction(), map[string]bool{}
	in.policy.retryable = f.policy.retryable || in.outer != nil && in.outer.policy.retryable
	in.world.noteRun(ctx, in.run)

	failed := f.body.run(ctx, in)
	// An honest function does not say that nothing happened after its own effect.
	if failed != nil && in.acted.Load() {
		if retryable := in.policy.retryable && status.Code(failed.error) == codes.ResourceExhausted; retryable || failed.kind == nothingHappened {
			failed = in.fail(in.function, unavailable)
		}
	}
	in.world.noteReturn(ctx, in.run, failed)
	if failed != nil {
		return "", failed
	}
	return in.result(), nil
}

func (b block) run(ctx context.Context, in place) *failure {
	for _, s := range b {
		if in.server.dead() {
			return &failure{errors.New("the server is dead"), broken}
		}
		if failed := s.run(ctx, in); failed != nil {
			return failed
		}
	}
	return nil
}

func (s charge) run(ctx context.Context, in place) *failure {
	bank, e := &in.world.bank, effect{name: in.name(s.name), repeatable: in.policy.recovery == rerun}
	receipt, failed := bank.charge(ctx, in, s, e, bank.nextOutcome(e.name, s.script))
	in.yield(receipt)
	return failed
}

func (s remoteCharge) run(ctx context.Context, in place) *failure {
	in.calling.Store(true)
	defer in.calling.Store(false)
	refusable := in.hasUnansweredStep("") || in.stopped.Load()
	receipt, err := in.world.callDownstream(ctx, in, s.charge)
	if s.retries && status.Code(err) == codes.Unavailable {
		in.world.noteException("only a keyed call's downstream retry keeps its key")
		receipt, err = in.world.callDownstream(ctx, in, s.charge)
	}
	if err != nil && refusable {
		in.noteRefusal()
		return &failure{err, unansweredStep}
	}
	if err != nil {
		return downstreamFailure(in, err)
	}
	in.acted.Store(true) // even if the receipt is a replay
	in.yield(receipt)
	return nil
}

func (s ending) run(_ context.Context, in place) *failure {
	o := in.world.bank.nextOutcome(in.name(s.name), s.script)
	if o == "" {
		return nil
	}
	return in.fail(in.name(s.name), o)
}

func (s transaction) run(ctx context.Context, in place) *failure {
	w, tx := in.world, in.server.begin()
	row := effect{name: in.name(s.name), receipt: w.bank.newReceipt(in.name(s.name)), by: in}
	o := w.bank.nextOutcome(row.name, s.script)
	tx.failsComplete = o == completeFails
	// finish reports whether the transaction is known to have committed.
	finish := func(commit bool) bool {
		if commit && o == slow {
			time.Sleep(slowness)
		}
		time.Sleep(tick)
		committed := tx.end(commit && o != rollsBack)
		if committed {
			w.bank.add(row)
		}
		time.Sleep(tick)
		return committed && o != replyLost
	}
	if o != "" && o != slow {
		w.noteTrouble()
		w.noteException("a transaction fails")
	}
	if s.outside {
		in.finishOutside = finish
	}

	in.yield(row.receipt)
	time.Sleep(tick)
	refusable := in.hasUnansweredStep("")
	err := idempotency.Complete(ctx, tx, in.response(in.result()))
	if err != nil && refusable {
		in.noteRefusal()
	}
	ok := err == nil || s.ignoresComplete
	in.completed.Store(true)
	if !s.outside {
		ok = finish(ok) || ok && s.ignoresCommit
	}
	if !ok {
		return in.fail(row.name, unavailable)
	}
	return nil
}

func (s loop) run(ctx context.Context, in place) *failure {
	for i := range s.items {
		if failed := s.body.run(ctx, place{in.run, fmt.Sprintf("%s.%d", in.item, i), in.instead}); failed != nil {
			return failed
		}
	}
	return nil
}

func (s group) run(ctx context.Context, in place) *failure {
	g := &errgroup.Group{}
	if s.kind == cancelOthers {
		g, ctx = errgroup.WithContext(ctx)
	}
	ended := make(chan *failure, len(s.branches))
	for i, branch := range s.branches {
		g.Go(func() (err error) {
			var failed *failure
			defer func() {
				if p := recover(); p != nil {
					failed = &failure{recovered(p), broken}
				}
				if failed != nil {
					in.world.noteException("which branch fails first is a race")
				}
				err = failed.cause()
				ended <- failed
			}()
			time.Sleep(time.Duration(i) * 10 * time.Microsecond) // which gives them one order
			failed = branch.run(ctx, in)
			return nil
		})
	}
	wait := func() { _ = g.Wait() } // whose error has come through ended
	switch {
	case s.kind != abandonOthers:
		defer wait()
	case !in.world.resumed: // A resumed run may begin while the world waits; awaitOrder outlasts its branches.
		in.world.running.Go(wait)
	}
	for range s.branches {
		if failed := <-ended; failed != nil {
			return failed
		}
	}
	return nil
}

// A step whose error was caught yields its name with one of these endings.
const (
	// failedMark is for a step that has answered with an error, or has said that it did nothing.
	failedMark = ":failed"
	// missingMark is for one that was refused or is unknown. No success may have it.
	missingMark = ":missing"
)

func (s step) run(ctx context.Context, in place) *failure {
	name := in.name(s.name)
	result, failed, mark := s.try(ctx, in)
	for i := 0; i < s.retries && failed != nil && failed.kind != definite; i++ {
		if !s.hasOneAction() {
			in.world.noteException("only a keyed call skips the finished steps inside one that is tried again")
		}
		result, failed, mark = s.try(ctx, in)
	}
	switch {
	case failed == nil:
		in.yield(result)
		return nil
	case s.catches == catchAll, s.catches == catchDecline && errors.Is(failed.error, errDeclined):
		in.yield(name + mark)
		if mark == missingMark {
			in.stopped.Store(true)
		}
		if s.hasOneAction() {
			in.instead = append(slices.Clip(in.instead), name)
		}
		return s.fallback.run(ctx, in)
	default:
		return failed
	}
}

// try calls Step once.
func (s step) try(ctx context.Context, in place) (_ string, _ *failure, mark string) {
	w, name, began := in.world, in.name(s.name), time.Now()
	refusable := in.hasUnansweredStep(name)
	ran, didNothing := false, false
	result, err := idempotency.Step(ctx, name, func(ctx context.Context) (string, error) {
		inner := &run{request: in.request, outer: in.run, function: name, response: text}
		result, failed := s.call(ctx, place{inner, in.item, in.instead})
		ran, didNothing = true, failed != nil && (failed.kind == nothingHappened || failed.kind == unansweredStep)
		if failed != nil && failed.kind == broken && s.policy.recovery == singleTransaction {
			didNothing = !inner.acted.Load()
		}
		in.setUnanswered(name, didNothing)
		if inner.stopped.Load() {
			in.stopped.Store(true)
		}
		return result, failed.cause()
	}, append(s.policy.options(w), s.undoOptions(in)...)...)
	if err != nil && !ran && (refusable || in.hasUnansweredStep(name)) {
		in.noteRefusal()
	}

	got := replyOf(result, err, idempotency.IsFinal(err))
	retryable := (s.policy.retryable || in.policy.retryable) && got.code == codes.ResourceExhausted
	w.noteReply(observation{
		function: name, reply: got, declined: errors.Is(err, errDeclined), retryable: retryable,
		request: in.request, period: period{began, time.Now()}, savedLater: s.policy.recovery == "",
	})
	switch reason := idempotency.Reason(err); {
	case err == nil:
		return result, nil, ""
	case reason == "" && didNothing:
		return "", &failure{err, unansweredStep}, failedMark
	case reason == "" && !retryable && (got.final || ran && !w.keyed) && isDefinite(got.code):
		return "", &failure{err, definite}, failedMark
	default:
		return "", &failure{err, unansweredStep}, missingMark
	}
}

// noteRefusal is for what has failed because another step has no answer.
func (r *run) noteRefusal() {
	r.stopped.Store(true)
	r.world.noteException("something is refused after a step with no answer")
}

func (r *run) setUnanswered(step string, unanswered bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if delete(r.unanswered, step); unanswered {
		r.unanswered[step] = true
	}
}

func (r *run) hasUnansweredStep(except string) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.ContainsFunc(slices.Collect(maps.Keys(r.unanswered)), func(step string) bool { return step != except })
}
