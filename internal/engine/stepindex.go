package engine

import (
	"context"
	"encoding/binary"
	"errors"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/idempotency/idempotency/internal/cow"
	"github.com/idempotency/idempotency/internal/envelope"
	"github.com/idempotency/idempotency/store"
)

var (
	// ErrStepsExpired is why no step of an old call can run.
	ErrStepsExpired    = errors.New("the call is older than its TTL, so its finished steps are no longer known")
	errIndexUnreadable = errors.New("the list of the call's steps cannot be read")
)

// stepIndex is a journal of the paths of a call's steps, for operators. A step's path
// is there before the step runs. The index also records when the call first began, so
// that this is known after a release. An entry is: began(Unix ms) path... build
//
// The build is text that starts with buildPrefix. Version 2 of the format has none, and its
// readers take it for the path of a step that has not begun.
//
// After a release, the index and the steps expire before the claim says that they do. So a
// note of the true beginning outlasts them. It is a journal of one such entry, whose name is
// the call's ID and then the beginning that the claim has, as a varint of Unix ms.
type stepIndex struct {
	call      *Attempt
	foreign   foreignSteps
	preloaded sync.Once

	mu      sync.Mutex // held during store calls
	journal journal
	loaded  bool
	listed  map[string]bool
	covered int // how many of the attempt's paths, in order, are known to be listed
	began   time.Time
	earlier bool // another attempt may have run steps

	predictedUndos map[string]bool // the steps that have one in the first entry, if this attempt made it

	claimed time.Time // when the call began, by its claim
	note    journal
}

func newStepIndex(call *Attempt) *stepIndex {
	l := call.lease
	x := &stepIndex{
		call: call, journal: indexJournal(l.store, call.engine.keys, l.id), listed: map[string]bool{},
		began: l.claim.started, earlier: l.takeover,
	}
	if l.series.known() {
		x.began = l.series.since
	} else if !l.firstSent.IsZero() && time.Since(l.firstSent) > l.claim.stepsTTL() {
		x.began = l.firstSent // The call was forgotten when it expired, and so were its steps.
	}
	x.claimed, x.note = x.began, x.journal
	x.note.name = binary.AppendUvarint(l.id[:len(l.id):len(l.id)], uint64(x.claimed.UnixMilli()))
	return x
}

func indexJournal(st storeClient, keys envelope.Keys, call store.ID) journal {
	return journal{store: st, keys: keys, name: call[:]}
}

// buildPrefix starts no escaped name.
const buildPrefix = "%build"

type indexEntry struct {
	began time.Time
	paths []string
	build string
}

func readIndexEntry(data []byte) (indexEntry, error) {
	r := envelope.NewReader(data)
	entry := indexEntry{began: time.UnixMilli(int64(r.Number()))}
	for r.More() {
		if text, isBuild := strings.CutPrefix(string(r.Text()), buildPrefix); isBuild {
			entry.build = text
		} else {
			entry.paths = append(entry.paths, text)
		}
	}
	if r.End() != nil || len(entry.paths) == 0 {
		return indexEntry{}, errIndexUnreadable
	}
	return entry, nil
}

// list starts to add the paths of a step and of its undo, while the step is being claimed.
// The function that it returns waits for that. again says that this very attempt has taken
// the step before. claim is the place of the step's claim, and the second result replaces it.
func (x *stepIndex) list(ctx context.Context, paths []string, again bool, claim *member) (func() history, *member) {
	var place *member
	if x.mu.TryLock() {
		listed, h, mustRead := len(x.missing(paths)) == 0 && !x.needsNote(), x.history(again, nil), x.mustRead()
		x.mu.Unlock()
		if listed {
			return func() history { return h }, claim
		}
		if !mustRead {
			claim, place = claim.withCompanion()
		}
	}
	done, ad := make(chan history, 1), x.call.engine.admission
	ad.hold()
	go func() {
		defer ad.leave()
		x.mu.Lock()
		h := x.history(again, x.add(ctx, paths[0], place))
		x.mu.Unlock() // first, or the next step might find the index busy
		place.hold()
		done <- h
	}()
	return sync.OnceValue(func() history { return <-done }), claim
}

func (x *stepIndex) mustRead() bool { return x.earlier && !x.loaded }

// preload reads what earlier attempts have listed. If that fails, the next step's add says so.
func (x *stepIndex) preload(ctx context.Context) {
	x.preloaded.Do(func() {
		x.mu.Lock()
		defer x.mu.Unlock()
		_ = x.readEarlier(ctx)
	})
}

// readEarlier needs x.mu.
func (x *stepIndex) readEarlier(ctx context.Context) error {
	if !x.mustRead() {
		return nil
	}
	err := x.journal.read(ctx, x.load)
	if err == nil && x.journal.length == 0 {
		err = x.note.read(ctx, x.loadNote)
	}
	x.loaded = err == nil
	return err
}

// add lists step, with every other that has begun, so that concurrent steps share a write.
// It needs x.mu.
func (x *stepIndex) add(ctx context.Context, step string, place *member) error {
	if err := x.readEarlier(ctx); err != nil {
		return err
	}
	wanted := x.call.steps.Load().paths()[x.covered:]
	for paths := x.missing(wanted); len(paths) > 0; paths = x.missing(wanted) {
		if x.journal.length == 0 {
			paths = x.call.engine.stepPredictor.predict(x.call.Method, paths)
			x.predictedUndos = map[string]bool{}
			for _, path := range paths {
				if step, isUndo := UndoneStep(path); isUndo {
					x.predictedUndos[step] = true
				}
			}
		}
		written, _, err := x.journal.append(ctx, x.entry(paths...), time.Until(x.expires()), place, x.load)
		if err != nil {
			return err
		}
		for i := 0; written && i < len(paths); i++ {
			x.listed[paths[i]] = true
		}
	}
	x.covered += len(wanted)
	if !x.needsNote() {
		return nil
	}
	_, _, err := x.note.append(ctx, x.entry(step), time.Until(x.claimed.Add(x.call.lease.claim.stepsTTL())), place, x.loadNote)
	return err
}

func (x *stepIndex) needsNote() bool {
	return x.note.length == 0 && x.began.UnixMilli() < x.claimed.UnixMilli()
}

func (x *stepIndex) entry(paths ...string) []byte {
	entry := binary.AppendUvarint(nil, uint64(x.began.UnixMilli()))
	for _, path := range paths {
		entry = envelope.AppendText(entry, path)
	}
	return envelope.AppendText(entry, buildPrefix+x.call.engine.Build)
}

// missing returns what the index lacks for paths, in which any undo follows its step. It needs x.mu.
func (x *stepIndex) missing(paths []string) []string {
	wanted := slices.Clone(paths)
	for i, step := range paths {
		if x.predictedUndos[step] && (i+1 == len(paths) || paths[i+1] != step+undoSuffix) {
			wanted = append(wanted, step+noUndoSuffix)
		}
	}
	return slices.DeleteFunc(wanted, func(path string) bool { return x.listed[path] })
}

// load takes in an entry that another attempt wrote.
func (x *stepIndex) load(_ store.ID, data []byte) error {
	entry, err := readIndexEntry(data)
	if err != nil {
		return err
	}
	x.addEarlier(entry.began)
	for _, path := range entry.paths {
		x.listed[path] = true
	}
	if entry.build != x.call.engine.Build {
		x.foreign.add(entry.paths)
	}
	return nil
}

func (x *stepIndex) loadNote(_ store.ID, data []byte) error {
	entry, err := readIndexEntry(data)
	if err == nil {
		x.addEarlier(entry.began)
	}
	return err
}

func (x *stepIndex) addEarlier(began time.Time) {
	x.earlier = true
	if began.Before(x.began) {
		x.began = began
	}
}

func (x *stepIndex) beganAt() time.Time {
	x.mu.Lock()
	defer x.mu.Unlock()
	return x.began
}

func (x *stepIndex) expires() time.Time { return x.began.Add(x.call.lease.claim.stepsTTL()) }

// history needs x.mu.
func (x *stepIndex) history(again bool, err error) history {
	h := history{first: !x.earlier && !again, expires: x.expires(), err: err}
	switch {
	case h.first || err != nil:
	case time.Until(h.expires) <= 0:
		h.err = ErrStepsExpired
	case x.call.Number > 1 && !x.call.lease.series.known():
		// Nothing is known of the earlier attempts: they were forgotten, or a build
		// with no steps may have made them.
		h.firstSent, h.vouchedSince = x.began.Add(-time.Millisecond), x.began
	default:
		h.firstSent = x.began
	}
	return h
}

// stepPredictor remembers the steps of each method whose calls all take the same ones.
// The index lists them all with the first step, which saves each later step a write.
type stepPredictor struct {
	byMethod cow.Map[string, *atomic.Pointer[prediction]]
}

type prediction struct {
	paths     []string
	confirmed bool // two calls in a row had these steps
}

const maxPredictions = 1024

func (p *stepPredictor) learn(method string, paths []string) {
	if paths == nil {
		return
	}
	slot := p.byMethod.Snapshot()[method]
	if slot == nil {
		slot, _ = p.byMethod.Add(method, new(atomic.Pointer[prediction]), maxPredictions)
	}
	last := slot.Load()
	if same := last != nil && slices.Equal(last.paths, paths); !same || !last.confirmed {
		slot.Store(&prediction{paths, same})
	}
}

// predict returns the paths to list for a call whose first step has the paths first.
func (p *stepPredictor) predict(method string, first []string) []string {
	if slot := p.byMethod.Snapshot()[method]; slot != nil {
		last, n := slot.Load(), len(first)
		if last != nil && last.confirmed && len(last.paths) > n && slices.Equal(last.paths[:n], first) && !IsUndo(last.paths[n]) {
			return last.paths
		}
	}
	return first
}
