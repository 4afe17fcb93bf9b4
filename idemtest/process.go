package idemtest

import (
	"context"
	"fmt"
	"runtime"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/engine"
	"github.com/idempotency/idempotency/internal/wait"
	"github.com/idempotency/idempotency/store"
)

var errCrashed = fmt.Errorf("idemtest: the server has crashed: %w", store.ErrNotWritten)

// longAgo is longer than any lease may be.
const longAgo = 20 * 365 * 24 * time.Hour

// process simulates a server that serves one call. It is its guard's store
// and observer, and so sees each step begin and end on the step's own goroutine.
//
// A crash cuts it off from the store, and halts each goroutine at its next such
// point. Unlike a panic, that runs none of the handler's deferred functions.
type process struct {
	store.Store
	guard *idempotency.Guard
	// afterCrash says that the owner of any other claim is dead.
	afterCrash bool

	crashed   chan struct{}
	duplicate chan struct{} // closed when it has found its key running
	// Halted goroutines exit when unwind is closed, and go on when resume is.
	unwind, resume chan struct{}

	mu     sync.Mutex // held during writes, so that none lands after a crash
	at     point
	claims []*claim
	halted []string // paths
	ending idempotency.Event
	// resumeErr says why the function given to WithResume could not run, or that it panicked.
	resumeErr error
}

// claim is a key that a process has claimed: its call's or a step's.
type claim struct {
	id     store.ID
	owner  store.Token
	path   string
	target bool // the crash is to happen in it
	// resumable says that servers resume its call.
	resumable bool
	// unwritten says that it is under WithSingleTransaction, and seen only as it ends.
	unwritten bool
	// committed says that a transaction saved its answer.
	committed, ended bool
}

func newProcess(s Server, at point, afterCrash bool) (p *process, err error) {
	p = &process{
		Store: s.Store, at: at, afterCrash: afterCrash,
		crashed: make(chan struct{}), duplicate: make(chan struct{}), unwind: make(chan struct{}), resume: make(chan struct{}),
	}
	p.guard, err = s.newGuard(p, idempotency.WithObserver(p.observe))
	return p, err
}

func isClosed(c chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}

// closeOnce needs p.mu.
func closeOnce(c chan struct{}) {
	if !isClosed(c) {
		close(c)
	}
}

// find needs p.mu. It returns nil if there is no such claim.
func (p *process) find(match func(*claim) bool) *claim {
	if i := slices.IndexFunc(p.claims, match); i >= 0 {
		return p.claims[i]
	}
	return nil
}

// Get implements [store.Store].
func (p *process) Get(ctx context.Context, id store.ID) (store.Record, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if isClosed(p.crashed) {
		return store.Record{}, errCrashed
	}
	rec, err := p.Store.Get(ctx, id)
	return p.withLapsedLease(rec), err
}

// withLapsedLease backdates the lease of a claim whose owner has gone, so that no
// test waits for it. It needs p.mu.
func (p *process) withLapsedLease(rec store.Record) store.Record {
	switch {
	case rec.State != store.Held, p.find(func(c *claim) bool { return c.owner == rec.Version.Owner }) != nil:
	case p.afterCrash, rec.Lease <= 0:
		rec.Lease = -longAgo
	default:
		closeOnce(p.duplicate)
	}
	return rec
}

// Put implements [store.Store].
func (p *process) Put(ctx context.Context, id store.ID, old store.Version, next store.Record) (store.Record, error) {
	next.Lease = max(next.Lease, 0) // a backdated claim may be put back
	p.mu.Lock()
	owned := func(c *claim) bool { return c.owner == next.Version.Owner }
	if next.State != store.Held || next.Lease == 0 || p.find(owned) != nil {
		defer p.mu.Unlock()
		return p.write(ctx, id, old, next)
	}
	c := &claim{id: id, owner: next.Version.Owner, path: pathOf(ctx, id, next), resumable: next.Indexed}
	rec, err := p.acquire(ctx, c, old, next)
	crashed := isClosed(p.crashed)
	p.mu.Unlock()
	if crashed {
		p.halt(c.path)
		return store.Record{}, errCrashed
	}
	return rec, err
}

// acquire is Put for a new claim. It needs p.mu.
func (p *process) acquire(ctx context.Context, c *claim, old store.Version, next store.Record) (store.Record, error) {
	p.markTarget(c)
	p.crashIf(c, unclaimed)
	if isClosed(p.crashed) {
		return store.Record{}, errCrashed
	}
	stored := next
	if c.target && p.at.moment == uncommitted {
		// A real transaction cannot be seen from here. Under another owner its
		// Complete fails, so it rolls back as a dead process's does.
		stored.Version.Owner[0]++
	}
	rec, err := p.Store.Put(ctx, c.id, old, stored)
	if err != nil || !rec.Is(stored) {
		return p.withLapsedLease(rec), err
	}
	p.claims, rec.Version = append(p.claims, c), next.Version
	p.crashIf(c, claimed)
	return rec, nil
}

// write is Put for anything else. It needs p.mu.
func (p *process) write(ctx context.Context, id store.ID, old store.Version, next store.Record) (store.Record, error) {
	c := p.find(func(c *claim) bool { return c.id == id })
	switch {
	case isClosed(p.crashed):
		return store.Record{}, errCrashed
	case c == nil, next.Lease > 0, ctx.Value(committing{}) != nil:
	case c.target && (p.at.moment == uncommitted || p.at.moment == unsaved):
		return store.Record{}, errCrashed // the crash follows, on the step's own goroutine
	default: // a final write
		before, err := p.Store.Get(ctx, id)
		c.committed = c.committed || err == nil && before.State == store.Done
	}
	rec, err := p.Store.Put(ctx, id, old, next)
	return p.withLapsedLease(rec), err
}

// markTarget records whether the crash is to happen in this new claim. It needs p.mu.
func (p *process) markTarget(c *claim) {
	c.target = !isClosed(p.crashed) && p.at.picks(c.path, len(p.claims)+1)
	if c.target {
		p.at.path = c.path
	}
}

// crashIf needs p.mu.
func (p *process) crashIf(c *claim, moments ...moment) {
	if c.target && slices.Contains(moments, p.at.moment) {
		closeOnce(p.crashed)
	}
}

func (p *process) observe(ctx context.Context, e idempotency.Event) {
	switch {
	case e.Final:
		p.mu.Lock()
		defer p.mu.Unlock()
		p.ending = e
	case e.Decision == idempotency.ResumeFailed:
		p.mu.Lock()
		defer p.mu.Unlock()
		p.resumeErr = e.Err
	case e.Step != wholeCall && slices.Contains(stepEndings, e.Decision):
		p.returned(ctx, e.Step)
	}
}

var stepEndings = []idempotency.Decision{
	idempotency.Executed, idempotency.Replayed, idempotency.Refused, idempotency.Released, idempotency.LeftUnknown,
}

// returned is called when a step or the handler has returned, before anything else runs.
func (p *process) returned(ctx context.Context, path string) {
	p.mu.Lock()
	c := p.find(func(c *claim) bool { return c.path == path })
	if c == nil {
		c = &claim{path: path, unwritten: true}
		p.markTarget(c)
		p.claims = append(p.claims, c)
	}
	p.crashIf(c, uncommitted, unsaved)
	if path != wholeCall && p.at.moment != never {
		p.mu.Unlock()
		p.awaitSave(ctx, c.id)
		p.mu.Lock()
	}
	p.crashIf(c, saved)
	c.ended = !isClosed(p.crashed)
	crashed := isClosed(p.crashed)
	p.mu.Unlock()
	if crashed {
		p.halt(path)
	}
}

// awaitSave keeps a step's save from racing with a later crash.
func (p *process) awaitSave(ctx context.Context, id store.ID) {
	poll(ctx, callTimeout, func() bool {
		rec, err := p.Get(ctx, id)
		return err != nil || rec.Lease <= 0
	})
}

func (p *process) halt(path string) {
	p.mu.Lock()
	p.halted = append(p.halted, path)
	p.mu.Unlock()
	select {
	case <-p.resume:
	case <-p.unwind:
		runtime.Goexit()
	}
}

// allHalted reports whether each running step has halted, or contains a step that has.
func (p *process) allHalted() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return len(p.halted) > 0 && p.find(func(c *claim) bool {
		return !c.ended && !slices.ContainsFunc(p.halted, func(path string) bool {
			return c.path == wholeCall || path == c.path || strings.HasPrefix(path, c.path+"/")
		})
	}) == nil
}

func poll(ctx context.Context, limit time.Duration, done func() bool) {
	for end := time.Now().Add(limit); !done() && time.Now().Before(end); {
		if wait.Sleep(ctx, 100*time.Microsecond) != nil {
			return
		}
	}
}

// pathOf reads a claim that is not yet in any store.
func pathOf(ctx context.Context, id store.ID, claim store.Record) string {
	reader := engine.New(engine.Config{Store: oneRecord{id: id, rec: claim}, StoreTimeout: time.Second})
	e, _ := reader.InspectID(ctx, id) // the store never fails
	return e.Step
}

type oneRecord struct {
	store.Store
	id  store.ID
	rec store.Record
}

func (s oneRecord) Get(_ context.Context, id store.ID) (store.Record, error) {
	if id != s.id {
		return store.Record{}, nil
	}
	return s.rec, nil
}
