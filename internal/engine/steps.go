package engine

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"strings"
	"sync"
	"time"

	"github.com/idempotency/idempotency/internal/envelope"
	"github.com/idempotency/idempotency/store"
)

// The limits on one call's steps.
const (
	MaxSteps     = 10_000
	MaxStepDepth = 8
	MaxStepName  = 255
)

var (
	errStepsExpired    = errors.New("the call is older than its TTL, so its finished steps are no longer known")
	errIndexUnreadable = errors.New("the list of the call's steps cannot be read")
)

// steps is what one attempt at a call knows of that call's steps.
//
// A step is a key of its own, named by its call and its path. The answers of a
// call's steps all expire one TTL after the call first began, so none outlasts the
// call's own record, and from then on the call can start no step again.
//
// The index is a journal of their paths, for operators, which also keeps that
// first beginning across a release. A step's path is there before the step runs.
// An entry is: began(Unix ms) path...
type steps struct {
	call *Attempt

	mu    sync.Mutex
	used  map[string]bool // by this attempt
	order []string
	saves []<-chan struct{} // of steps that have returned, and that no later step has waited for

	indexMu sync.Mutex // held during store calls
	index   journal
	loaded  bool
	listed  map[string]bool
	began   time.Time
	earlier bool // another attempt may have run steps
}

func stepIndex(st *timedStore, keys envelope.Keys, call store.ID) journal {
	return journal{store: st, keys: keys, name: call[:]}
}

func readIndexEntry(entry []byte) (began time.Time, paths []string, _ error) {
	r := envelope.NewReader(entry)
	began = time.UnixMilli(int64(r.Number()))
	for r.More() {
		paths = append(paths, string(r.Text()))
	}
	if r.End() != nil || len(paths) == 0 {
		return began, nil, errIndexUnreadable
	}
	return began, paths, nil
}

var nameEscaper = strings.NewReplacer("%", "%25", "/", "%2F")

// DoStep is [Engine.Do] for a step of the attempt. It fills in req's identity and
// fingerprint, and returns an error if the name cannot be used.
func (a *Attempt) DoStep(ctx context.Context, name string, req *Request) (Result, error) {
	if a.lease == nil {
		return Result{}, errors.New("a reconciler has no steps")
	}
	s, path := a.stepsOfCall(), nameEscaper.Replace(name)
	if a.Step != "" {
		path = a.Step + "/" + path
	}
	if err := s.use(name, path); err != nil {
		return Result{}, err
	}
	req.Identity, req.Sum = a.Identity, a.lease.claim.sum
	req.Step = path

	c := newCall(ctx, a.engine, req, stepID(s.call.ID, path))
	defer c.end()
	c.steps, c.history = s, s.list(ctx, path)
	a.engine.admission.hold()
	return c.lead(), nil
}

func (a *Attempt) stepsOfCall() *steps {
	if a.steps.Load() == nil {
		l := a.lease
		s := &steps{
			call: a, used: map[string]bool{}, listed: map[string]bool{}, index: stepIndex(l.store, a.engine.keys, l.id),
			began: l.claim.started, earlier: a.Number > 1,
		}
		if l.series.known() {
			s.began = l.series.since
		}
		a.steps.CompareAndSwap(nil, s)
	}
	return a.steps.Load()
}

func (s *steps) use(name, path string) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case strings.TrimSpace(name) == "" || len(name) > MaxStepName:
		return fmt.Errorf("its name must have 1 to %d bytes", MaxStepName)
	case strings.Count(path, "/") >= MaxStepDepth:
		return fmt.Errorf("steps are nested more than %d deep", MaxStepDepth)
	case s.used[path]:
		return errors.New("its name has been used already in this run; in a loop, add the item's id to it")
	case len(s.used) >= MaxSteps:
		return fmt.Errorf("the call has more than %d steps", MaxSteps)
	}
	s.used[path], s.order = true, append(s.order, path)
	return nil
}

// saving returns a channel to close when a step's save has had its first try. s may be nil.
func (s *steps) saving() chan<- struct{} {
	if s == nil {
		return nil
	}
	tried := make(chan struct{})
	s.mu.Lock()
	defer s.mu.Unlock()
	s.saves = append(s.saves, tried)
	return tried
}

// awaitSaves keeps a crash inside one step from leaving those before it in doubt.
// Their saves have been travelling beside its claim. s may be nil.
func (s *steps) awaitSaves() {
	if s == nil {
		return
	}
	s.mu.Lock()
	saves := s.saves
	s.saves = nil
	s.mu.Unlock()
	for _, tried := range saves {
		<-tried
	}
}

// list puts a path in the index, while its step is being claimed. The function
// that it returns waits for that.
func (s *steps) list(ctx context.Context, path string) func() history {
	if s.indexMu.TryLock() {
		listed, h := s.listed[path], s.history(nil)
		if s.indexMu.Unlock(); listed {
			return func() history { return h }
		}
	}
	done, ad := make(chan history, 1), s.call.engine.admission
	ad.hold()
	go func() {
		defer ad.leave()
		s.indexMu.Lock()
		defer s.indexMu.Unlock()
		done <- s.history(s.add(ctx, path))
	}()
	return sync.OnceValue(func() history { return <-done })
}

// add needs indexMu.
func (s *steps) add(ctx context.Context, path string) error {
	if s.earlier && !s.loaded {
		if err := s.index.read(ctx, s.absorb); err != nil {
			return err
		}
		s.loaded = true
	}
	for !s.listed[path] {
		paths := []string{path}
		if s.index.length == 0 {
			paths = s.call.engine.usualSteps.startingWith(s.call.Method, path)
		}
		entry := binary.AppendUvarint(nil, uint64(s.began.UnixMilli()))
		for _, path := range paths {
			entry = envelope.AppendText(entry, path)
		}
		written, _, err := s.index.append(ctx, entry, time.Until(s.expires()), s.absorb)
		if err != nil {
			return err
		}
		for i := 0; written && i < len(paths); i++ {
			s.listed[paths[i]] = true
		}
	}
	return nil
}

// absorb takes in an entry that another attempt wrote.
func (s *steps) absorb(_ store.ID, entry []byte) error {
	began, paths, err := readIndexEntry(entry)
	if err != nil {
		return err
	}
	if s.earlier = true; began.Before(s.began) {
		s.began = began
	}
	for _, path := range paths {
		s.listed[path] = true
	}
	return nil
}

func (s *steps) expires() time.Time { return s.began.Add(s.call.lease.policy.TTL) }

// history needs indexMu.
func (s *steps) history(err error) history {
	h := history{first: !s.earlier, expires: s.expires(), err: err}
	switch {
	case !s.earlier || err != nil:
	case time.Until(h.expires) <= 0:
		h.err = errStepsExpired
	case s.call.Number > 1 && !s.call.lease.series.known():
		// Nothing is known of the attempts before that: they were forgotten, or a
		// build with no steps may have made them.
		h.firstSent, h.vouchedSince = s.began.Add(-time.Millisecond), s.began
	default:
		h.firstSent = s.began
	}
	return h
}
