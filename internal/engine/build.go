package engine

import (
	"context"
	"crypto/rand"
	"fmt"
	"hash/crc32"
	"io"
	"os"
	"slices"
	"strings"
	"sync"

	"github.com/idempotency/idempotency/internal/wait"
)

// A step's name is its identity, so a step that a deploy has renamed looks new. All that shows is
// a rerun which comes to a new step before it has reached one that an earlier run took. A loop
// over a map does that too. So it is suspect only if another build of the program took that step,
// and each entry of a step index says which build wrote it.

// thisBuild is a checksum of the running program. A program that cannot be read counts as a build
// of its own.
var thisBuild = sync.OnceValue(func() string {
	path, _ := os.Executable() // If that fails, so does Open.
	program, err := os.Open(path)
	if err != nil {
		return rand.Text()
	}
	defer program.Close()
	sum := crc32.NewIEEE()
	if _, err := io.Copy(sum, program); err != nil {
		return rand.Text()
	}
	return fmt.Sprintf("%08x", sum.Sum32())
})

// foreignSteps is the steps of a call that other builds have listed.
type foreignSteps struct {
	mu     sync.Mutex // held during store calls
	listed map[string]bool
	unread []string            // not yet looked up; a listed step may never have begun
	begun  map[string][]string // by the path of the step around them
}

func (f *foreignSteps) add(paths []string) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.listed == nil {
		f.listed, f.begun = map[string]bool{}, map[string][]string{}
	}
	for _, path := range paths {
		if isHandlersStep(path) {
			f.listed[path], f.unread = true, append(f.unread, path)
		}
	}
}

func (f *foreignSteps) has(path string) bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.listed[path]
}

func (f *foreignSteps) isEmpty() bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	return len(f.listed) == 0
}

// unreached returns those that have begun directly inside outer, and that the run of a has not reached.
func (f *foreignSteps) unreached(a *Attempt, outer string) ([]string, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if len(f.unread) > 0 {
		if err := f.read(a); err != nil {
			return nil, err
		}
	}
	if len(f.begun[outer]) > 0 {
		f.begun[outer] = slices.DeleteFunc(f.begun[outer], a.stepsOfCall().reached)
	}
	return slices.Clone(f.begun[outer]), nil
}

// read needs f.mu.
func (f *foreignSteps) read(a *Attempt) error {
	s := a.stepsOfCall()
	f.unread = slices.DeleteFunc(slices.DeleteFunc(f.unread, s.reached), s.call.mayOmit())
	steps, err := a.engine.getSteps(a, a.lease.store, a.Identity, s.call.ID, f.unread)
	if err != nil {
		return err
	}
	for i, path := range f.unread {
		if steps[i].State != StateAbsent {
			f.begun[outerStep(path)] = append(f.begun[outerStep(path)], path)
		}
	}
	f.unread = nil
	return nil
}

func outerStep(path string) string { return path[:max(strings.LastIndexByte(path, '/'), 0)] }

// FormerNames returns the steps that a deploy may have renamed to a's, which is about to run. A
// step that has begun before has none, unless only this build knows its name.
func (a *Attempt) FormerNames() ([]string, error) {
	foreign := &a.stepsOfCall().index.foreign
	if a.Number > 1 && foreign.has(a.Step) || IsUndo(a.Step) {
		return nil, nil
	}
	return foreign.unreached(a, outerStep(a.Step))
}

// awaitFormerNames gives the handler's other goroutines a lease to reach the steps that would stop
// a new one of a's. That comes before its claim, which a crash would leave in doubt. After an error
// it only stops waiting, since [Attempt.FormerNames] decides.
func (a *Attempt) awaitFormerNames(ctx context.Context, path string) {
	s := a.stepsOfCall()
	if !s.call.lease.takeover || IsUndo(path) {
		return
	}
	s.index.preload(ctx)
	behind := func() bool {
		paths, _ := s.index.foreign.unreached(a, a.Step)
		return len(paths) > 0
	}
	if !behind() {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, s.call.lease.policy.Lease)
	defer cancel()
	step, err := a.engine.get(ctx, a.lease.store, a.Identity, StepID(s.call.ID, path))
	isNew := step.State == StateAbsent || step.State != StateDone && !s.index.foreign.has(path)
	for err == nil && isNew && behind() {
		err = wait.Sleep(ctx, pollInterval)
	}
}

// DroppedSteps returns the steps that another build took inside a, which is about to succeed
// without them. A deploy may have moved them, so that they are about to run again.
func (a *Attempt) DroppedSteps() ([]string, error) {
	s := a.steps.Load()
	if s == nil || s.index.foreign.isEmpty() || a.hasCommitted() {
		return nil, nil
	}
	return readAfterRun(a, func() ([]string, error) { return s.index.foreign.unreached(a, a.Step) })
}
