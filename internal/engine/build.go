package engine

import (
	"crypto/rand"
	"fmt"
	"hash/crc32"
	"io"
	"os"
	"slices"
	"strings"
	"sync"
	"time"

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
	mu     sync.Mutex          // held during store calls
	unread []string            // not yet looked up; a listed step may never have begun
	begun  map[string][]string // by the path of the step around them
}

func (f *foreignSteps) add(paths []string) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, path := range paths {
		if isHandlersStep(path) {
			f.unread = append(f.unread, path)
		}
	}
}

// unreached returns one that has begun beside the step a, and that this run has not reached, or "".
func (f *foreignSteps) unreached(a *Attempt) (string, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if len(f.unread)+len(f.begun) == 0 {
		return "", nil
	}
	s := a.stepsOfCall()
	f.unread = slices.DeleteFunc(f.unread, s.reached)
	steps, err := a.engine.getSteps(a, a.lease.store, a.Identity, s.call.ID, f.unread)
	if err != nil {
		return "", err
	}
	if f.begun == nil {
		f.begun = map[string][]string{}
	}
	for i, path := range f.unread {
		if steps[i].State != StateAbsent {
			f.begun[outerStep(path)] = append(f.begun[outerStep(path)], path)
		}
	}
	f.unread = nil

	outer := outerStep(a.Step)
	f.begun[outer] = slices.DeleteFunc(f.begun[outer], s.reached)
	if left := f.begun[outer]; len(left) > 0 {
		return left[0], nil
	}
	return "", nil
}

func outerStep(path string) string { return path[:max(strings.LastIndexByte(path, '/'), 0)] }

// FormerName returns a step that a deploy may have renamed to a's, which is about to run, or "".
// Another goroutine of the handler may be on its way to that step, so it gets a lease to arrive.
func (a *Attempt) FormerName() (string, error) {
	s := a.stepsOfCall()
	call := s.call.lease
	if a.Number > 1 || IsUndo(a.Step) || call.claim.omitsSteps {
		return "", nil
	}
	for end := time.Now().Add(call.policy.Lease); ; {
		path, err := s.index.foreign.unreached(a)
		if path == "" || !time.Now().Before(end) {
			return path, err
		}
		if err := wait.Sleep(a, pollInterval); err != nil {
			return "", err
		}
	}
}
