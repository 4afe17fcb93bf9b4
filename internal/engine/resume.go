package engine

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"math"
	"math/rand/v2"
	"runtime"
	"runtime/debug"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sync/semaphore"

	"github.com/idempotency/idempotency/internal/wait"
	"github.com/idempotency/idempotency/store"
)

// Resuming is a retry that a server makes by itself, through the same loop as any other.
// All that it needs is in the claim: the request, the number of tries so far, and by its
// lease the time of the last. So servers share one backoff, and the store picks one of them
// for each try.

// A server starts at most 400 tries a second, and has at most maxResuming under way, so that
// live calls keep their share. A try that has run for a lease no longer counts.
const (
	resumeSpacing = 2500 * time.Microsecond
	maxResuming   = 128
)

// Resumable is a method that this server can resume.
type Resumable struct {
	Policy *Policy
	// Resume passes r to [Engine.Resume], and reports whether the call now has its answer.
	// It fails if it cannot read the request. ctx does not end.
	Resume func(ctx context.Context, r *Resumption) (answered bool, _ error)
}

// Resumption is a call that is due to be resumed.
type Resumption struct {
	Identity
	Sum  Sum
	Kept []byte // as in [Request]

	id   store.ID
	seen snapshot
}

// Resume is [Engine.Do] for a call that has no caller. It runs the handler only in place of
// the very claim that r saw. Otherwise the result's Ending is NotRun.
func (e *Engine) Resume(ctx context.Context, r *Resumption, req *Request) Result {
	if !e.admission.enter() {
		return Result{}
	}
	c := newCall(ctx, e, req, r.id)
	defer c.waiter.end()
	c.resuming = r
	return c.lead()
}

// resumer finds the calls that nobody has come back for.
type resumer struct {
	engine  *Engine
	methods map[string]Resumable
	cancel  context.CancelFunc
	slots   *semaphore.Weighted

	mu sync.Mutex
	// known has the calls that this server has seen without an answer, in case the store
	// loses its index. It is true while a try is under way here.
	known      map[store.ID]bool
	recoveries map[string]recovery // by method
	count      int
	oldest     time.Time
}

// recovery is a call that has got its answer after failed tries, which suggests that a
// dependency has returned.
type recovery struct {
	at      time.Time
	resumes int
}

// StartResuming resumes the methods' calls until [Engine.Close]. It must come before any call.
func (e *Engine) StartResuming(methods map[string]Resumable) {
	ctx, cancel := context.WithCancel(context.Background())
	r := &resumer{
		engine: e, methods: methods, cancel: cancel, slots: semaphore.NewWeighted(maxResuming),
		known: map[store.ID]bool{}, recoveries: map[string]recovery{},
	}
	interval := 5 * time.Second
	for _, m := range methods {
		interval = min(interval, max(m.Policy.Lease/4, 10*time.Millisecond))
	}
	e.resumer = r
	e.admission.hold()
	go func() {
		defer e.admission.leave()
		defer r.setBacklog(0, time.Time{})
		for wait.Sleep(ctx, interval) == nil {
			r.resumeAll(ctx, r.findDue(ctx))
		}
	}()
}

// ResumeNow makes one try at a call, if that is due, without waiting for a search to find it.
// The run has ctx's values.
func (e *Engine) ResumeNow(ctx context.Context, id store.ID) {
	if e.resumer != nil {
		e.resumer.resume(ctx, id, func() {})
	}
}

// stop may be called on nil, as may remember and backlog.
func (r *resumer) stop() {
	if r != nil {
		r.cancel()
	}
}

// remember notes a call of this server's that has ended without an answer.
func (r *resumer) remember(l *lease) {
	if r == nil || l.claim.request == nil || l.hasAnswer() {
		return
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if _, ok := r.known[l.id]; !ok {
		r.known[l.id] = false
	}
}

// backlog returns how many calls the last search found unknown, and the age of the oldest.
func (r *resumer) backlog() (count int, oldest time.Duration) {
	if r == nil {
		return 0, 0
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.count == 0 {
		return 0, 0
	}
	return r.count, time.Since(r.oldest)
}

func (r *resumer) setBacklog(count int, oldest time.Time) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.count, r.oldest = count, oldest
}

// findDue returns the calls that may be due, in an order that differs between servers.
func (r *resumer) findDue(ctx context.Context) (due []store.ID) {
	e, count, oldest := r.engine, 0, time.Now()
	r.mu.Lock()
	unlisted := maps.Clone(r.known)
	r.mu.Unlock()
	seen := map[store.ID]bool{} // a scan may repeat itself
	visit := func(id store.ID, rec store.Record) {
		s := newSnapshot(e.keys, id, rec, nil)
		r.mu.Lock()
		defer r.mu.Unlock()
		underWay := r.known[id]
		if _, ok := r.methods[s.claim.Method]; !ok || s.claim.request == nil {
			if !underWay {
				delete(r.known, id)
			}
			return
		}
		r.known[id] = underWay
		if seen[id] || s.state == running && s.claim.resumes == 0 {
			return
		}
		seen[id] = true
		count++
		if began := s.claim.began(); began.Before(oldest) {
			oldest = began
		}
		if !underWay && r.isDue(&s) {
			due = append(due, id)
		}
	}

	err := e.scan(ctx, store.Query{HeldOnly: true, Indexed: true}, func(found store.Entry) bool {
		delete(unlisted, found.ID)
		visit(found.ID, found.Record)
		return true
	})
	st := e.storeFor(ctx, Identity{}, time.Now())
	if err == nil {
		var reads errgroup.Group
		reads.SetLimit(64)
		for id := range unlisted {
			reads.Go(func() error {
				rec, err := st.get(ctx, id)
				if err == nil {
					visit(id, rec)
				}
				return err
			})
		}
		err = reads.Wait()
	}
	if err == nil {
		r.setBacklog(count, oldest)
	} else if ctx.Err() == nil {
		st.events.send(Event{Decision: ResumeFailed, Why: "the store could not be searched for unfinished calls", Err: err})
	}
	rand.Shuffle(len(due), func(i, j int) { due[i], due[j] = due[j], due[i] })
	return due
}

// isDue reports whether a claim has waited long enough. It needs r.mu.
func (r *resumer) isDue(s *snapshot) bool {
	unknownFor, lease := -s.record.Lease, s.claim.lease
	jitter := float64(s.record.Version.Rev) / math.MaxUint64 // which is random, and the same on every server
	// A recovery cuts short the wait of the calls that have failed about as often, and no
	// others. So calls that come and go do not wake one that always fails.
	last := r.recoveries[s.claim.Method]
	recovered := time.Since(last.at) < unknownFor && s.claim.resumes <= 2*last.resumes+2
	// A call that needs an operator is reported, and goes on once it is settled, however often it has failed.
	prompt := recovered || s.claim.blocked != ""
	return unknownFor >= resumeDelay(lease, s.claim.resumes, jitter) || prompt && unknownFor >= lease
}

func (r *resumer) resumeAll(ctx context.Context, due []store.ID) {
	start := time.Now()
	for i, id := range due {
		if wait.Sleep(ctx, time.Until(start.Add(time.Duration(i)*resumeSpacing))) != nil || r.slots.Acquire(ctx, 1) != nil {
			return
		}
		r.setUnderWay(id, true)
		r.engine.admission.hold()
		go func() {
			defer r.engine.admission.leave()
			defer r.setUnderWay(id, false)
			release := sync.OnceFunc(func() { r.slots.Release(1) })
			defer release()
			r.resume(ctx, id, release)
		}()
	}
}

func (r *resumer) setUnderWay(id store.ID, underWay bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.known[id] = underWay
}

// resume makes one try at a call, if that is still due.
func (r *resumer) resume(ctx context.Context, id store.ID, releaseSlot func()) {
	e := r.engine
	rec, err := e.storeFor(ctx, Identity{}, time.Now()).get(ctx, id)
	s := newSnapshot(e.keys, id, rec, err)
	m, ok := r.methods[s.claim.Method]
	r.mu.Lock()
	ok = ok && r.isDue(&s)
	r.mu.Unlock()
	if !ok {
		return
	}
	st := e.storeFor(ctx, s.claim.Identity, time.Now())
	_, kept, err := openAnswer(e.keys, id, s.claim.request)
	if err != nil || r.givesUp(ctx, st, id, &s, m.Policy) { // Another server may have the encryption key.
		return
	}

	defer time.AfterFunc(m.Policy.Lease, releaseSlot).Stop()
	defer func() {
		if p := recover(); p != nil {
			st.events.send(Event{Decision: ResumeFailed, Why: "the function given to WithResume panicked", Err: panicError(p)})
		}
	}()
	answered, err := m.Resume(context.WithoutCancel(ctx), &Resumption{Identity: s.claim.Identity, Sum: s.sum, Kept: kept, id: id, seen: s})
	if err != nil {
		st.events.send(Event{Decision: ResumeFailed, Why: "this server cannot read the call's request", Err: err})
	}
	if answered && s.claim.resumes > 0 {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.recoveries[s.claim.Method] = recovery{time.Now(), s.claim.resumes}
	}
}

// panicError leaves out a value of the program's own, which may quote the request.
func panicError(p any) error {
	if err, ok := p.(runtime.Error); ok {
		return fmt.Errorf("%w\n%s", err, debug.Stack())
	}
	return fmt.Errorf("a panic with a %T\n%s", p, debug.Stack())
}

// givesUp reports whether only an operator can help a call. The server that marks the claim
// says so, which makes that happen once.
func (r *resumer) givesUp(ctx context.Context, st storeClient, id store.ID, s *snapshot, p *Policy) bool {
	e, c := r.engine, s.claim
	why, step := "", ""
	switch {
	case time.Since(c.began()) >= c.stepsTTL():
		why, c.blocked = "the call is older than its TTL, so its steps have expired", "!"
	case s.state != unfinished && !p.mayRerun(c.number):
		why, c.blocked = "the call has used up its reruns", "!"
	case c.blocked == "", c.stoppedBuilds != nil && !slices.Contains(c.stoppedBuilds, e.Build): // This build may have the steps.
		return false
	case c.blocked == "!":
		why = "only an operator can settle the call"
	default:
		why, step = "only an operator can settle one of the call's steps", c.blocked[1:]
		entry, err := e.get(ctx, st, c.Identity, StepID(id, step))
		if err != nil || entry.State != StateUnknown {
			return err != nil
		}
	}
	if c.reported == c.blocked {
		return true
	}
	c.reported = c.blocked
	next := store.Record{State: store.Held, Version: newVersion(s.record.Version.Owner), TTL: s.record.TTL, Data: c.encode(id)}
	if found, err := e.saver.saveVerdict(ctx, st, id, s, next); err == nil && found.Is(next) {
		st.events.about.Step = step
		st.events.send(Event{Decision: GaveUp, Why: why, Cause: cmp.Or(c.cause, CauseCrash), NeedsOperator: true})
	}
	return true
}

// WithoutRequest returns the data of a claim without the request that it may keep.
func WithoutRequest(id store.ID, claim store.Record) []byte {
	if !claim.Indexed {
		return claim.Data
	}
	c, _ := decodeClaim(id, claim.Data) // which the engine has just written
	c.request = nil
	return c.encode(id)
}
