package redisstore_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/idempotency/idempotency/internal/skip"
	"github.com/idempotency/idempotency/store"
	"github.com/idempotency/idempotency/store/redisstore"
)

const (
	fleetLease  = time.Minute
	clockFormat = "04:05.000"
	fleetTTL    = 24 * time.Hour
	// storeTimeout is the guard's default.
	storeTimeout = 2 * time.Second
)

// fleet is servers on one model, on a fake clock. They use their stores as a guard
// does, and the fleet notes each run that the protocol should have prevented.
type fleet struct {
	t     *testing.T
	redis *model
	// perCommand is for the links of new servers.
	perCommand time.Duration
	// wrap and options break the defence, to show that the checks can fail.
	wrap    func(context.Context) context.Context
	options []redisstore.Option
	undated bool

	work    sync.WaitGroup
	mu      sync.Mutex
	servers []*server
	keys    []*key
	runs    int
	faults  []string
}

type server struct {
	*link
	number int
	store  store.Store // nil until New has returned
	ctx    context.Context
	cancel context.CancelFunc
	// gone is set once it has stopped, or has been silent for too long to be waited for.
	gone bool
}

type key struct {
	id        store.ID
	firstSent time.Time // zero unless the key is dated
	rerun     bool      // its unknown outcome may be taken over
	// runner ran it last. unknown says that that run left the outcome unknown.
	runner  *server
	unknown bool
	answer  []byte

	mu   sync.Mutex
	puts []put
}

type put struct {
	server      int
	sent, ended time.Time
	old         store.Version
	next, found store.Record
	err         error
}

// history is for a failure's message.
func (k *key) history() (text string) {
	k.mu.Lock()
	defer k.mu.Unlock()
	show := func(r store.Record) string {
		return fmt.Sprintf("{state %d, %x/%d, lease %v}", r.State, r.Version.Owner[:2], r.Version.Rev, r.Lease)
	}
	for _, p := range k.puts {
		text += fmt.Sprintf("\n  %s to %s, server %d put %s over %x/%d: %s, %v", p.sent.Format(clockFormat), p.ended.Format(clockFormat),
			p.server, show(p.next), p.old.Owner[:2], p.old.Rev, show(p.found), p.err)
	}
	return text
}

// withFleet returns what went wrong.
func withFleet(t *testing.T, test func(*fleet)) (faults []string) {
	synctest.Test(t, func(t *testing.T) {
		f := &fleet{t: t, redis: newModel()}
		defer func() {
			for _, s := range f.servers {
				f.kill(s)
			}
			f.work.Wait()
			time.Sleep(time.Minute) // for the heartbeats to stop, and stalled requests to arrive
			faults = f.faults
		}()
		test(f)
	})
	return faults
}

func (f *fleet) locked(fn func()) {
	f.mu.Lock()
	defer f.mu.Unlock()
	fn()
}

// add returns a server that has yet to start.
func (f *fleet) add() *server {
	s := &server{link: &link{model: f.redis, perCommand: f.perCommand}}
	s.ctx, s.cancel = context.WithCancel(context.Background())
	f.locked(func() { s.number, f.servers = len(f.servers), append(f.servers, s) })
	return s
}

// start returns once s has a store, or has been killed.
func (f *fleet) start(s *server) *server {
	ctx := skip.With(s.ctx, skip.Probe)
	if f.wrap != nil {
		ctx = f.wrap(ctx)
	}
	rdb := s.client()
	context.AfterFunc(s.ctx, func() { _ = rdb.Close() })
	st, err := redisstore.New(ctx, rdb, append(f.options, quiet)...)
	must(f.t, err)
	f.locked(func() { s.store = st })
	return s
}

func (f *fleet) join() *server { return f.start(f.add()) }

func (f *fleet) kill(s *server) {
	f.locked(func() { s.gone = true })
	s.end()
	s.cancel()
}

// leave stops s as a guard's Close does.
func (f *fleet) leave(s *server) {
	f.locked(func() { s.gone = true })
	ctx, cancel := context.WithTimeout(s.ctx, storeTimeout)
	defer cancel()
	_, _ = s.store.Get(ctx, store.LeaveID)
	f.kill(s)
}

func (f *fleet) newKey(dated, rerun bool) *key {
	k := &key{id: random(), rerun: rerun}
	if dated {
		k.firstSent = time.Now()
	}
	f.locked(func() { f.keys = append(f.keys, k) })
	return k
}

// fill has s answer n new keys.
func (f *fleet) fill(s *server, n int, dated bool) []*key {
	keys := make([]*key, n)
	for i := range keys {
		keys[i] = f.newKey(dated, false)
	}
	f.callAll(s, keys)
	return keys
}

// callAll retries each key until s has decided it, and returns how many it replayed.
func (f *fleet) callAll(s *server, keys []*key) (replays int) {
	const callers = 50
	concurrently(callers, func(caller int) {
		for i := caller; i < len(keys); i += callers {
			found, err := f.call(s, keys[i], answers, 0)
			for deadline := time.Now().Add(time.Minute); err != nil; found, err = f.call(s, keys[i], answers, 0) {
				if time.Now().After(deadline) {
					f.fault("a key is still refused after a minute: %v", err)
					return
				}
				time.Sleep(50 * time.Millisecond)
			}
			if found == store.Done {
				f.locked(func() { replays++ })
			}
		}
	})
	return replays
}

// awaitNewKey returns how long s takes to run a new key.
func (f *fleet) awaitNewKey(s *server) time.Duration {
	start := time.Now()
	f.fill(s, 1, false)
	return time.Since(start)
}

func (f *fleet) fault(format string, args ...any) {
	f.locked(func() { f.faults = append(f.faults, time.Now().Format(clockFormat)+" "+fmt.Sprintf(format, args...)) })
}

func (s *server) put(k *key, old store.Version, next store.Record) (store.Record, error) {
	ctx, cancel := context.WithTimeout(s.ctx, storeTimeout)
	defer cancel()
	sent := time.Now()
	found, err := s.store.Put(ctx, k.id, old, next)
	k.mu.Lock()
	defer k.mu.Unlock()
	k.puts = append(k.puts, put{s.number, sent, time.Now(), old, next, found, err})
	return found, err
}

// write keeps trying to put next in place of its owner's claim.
func (s *server) write(k *key, old store.Version, next store.Record) {
	for s.ctx.Err() == nil {
		found, err := s.put(k, old, next)
		switch {
		case err != nil:
			time.Sleep(100 * time.Millisecond)
		case found.Is(next) || found.State != store.Held || found.Version.Owner != old.Owner:
			return
		default:
			old = found.Version
		}
	}
}

// ending is how a handler ends.
type ending int

const (
	answers ending = iota
	breaks         // and leaves the key unknown
	doesNothing
)

// call makes one attempt, whose handler renews its claim after so many seconds, and returns the state that kept it from running.
func (f *fleet) call(s *server, k *key, end ending, seconds int) (store.State, error) {
	owner, rev := random(), uint64(0)
	next := func(state store.State, lease time.Duration) store.Record {
		rev++
		return store.Record{State: state, Version: store.Version{Owner: owner, Rev: rev}, Lease: lease, TTL: lease + fleetTTL}
	}
	var replaced store.Record
	claim := next(store.Held, fleetLease)
	giveBack := func() {
		if replaced.State != store.Held {
			replaced = next(store.Released, 0)
		}
		replaced.Version.Rev += 1000
		s.write(k, claim.Version, replaced)
	}
	found, err := s.put(k, none, claim)
	if err == nil && (found.State == store.Released || found.State == store.Held && found.Lease <= 0 && k.rerun) {
		replaced = found
		found, err = s.put(k, replaced.Version, claim)
	}
	switch {
	case err != nil:
		if !errors.Is(err, store.ErrNotWritten) {
			f.work.Go(giveBack)
		}
		return store.Absent, err
	case !found.Is(claim):
		f.checkReplay(k, found)
		return found.State, nil
	case found.PutBackSince.After(found.VouchedSince):
		f.fault("PutBackSince is after VouchedSince:%s", k.history())
		return store.Held, nil
	// A guard goes by VouchedSince here. The earlier date must be safe too.
	case !k.firstSent.IsZero() && k.firstSent.Before(found.PutBackSince.Add(10*time.Millisecond)) && !f.undated:
		s.write(k, claim.Version, next(store.Held, 0))
		return store.Held, nil
	case end == doesNothing:
		giveBack()
		return store.Absent, nil
	}

	f.noteRun(s, k, replaced.State == store.Held)
	if seconds > 0 {
		time.Sleep(time.Duration(seconds) * time.Second)
		renewal := next(store.Held, fleetLease)
		s.write(k, claim.Version, renewal)
		claim = renewal
		time.Sleep(rand.N(time.Second))
	}
	last := next(store.Held, 0)
	if end == answers {
		last = newAnswer(1000)
		last.TTL = fleetTTL
	}
	f.locked(func() {
		if k.runner == s {
			k.unknown, k.answer = end == breaks, last.Data
		}
	})
	s.write(k, claim.Version, last)
	return store.Absent, nil
}

// noteRun allows a second run only of a key that is undated and whose server has
// gone, or whose last run left it unknown and may be taken over.
func (f *fleet) noteRun(s *server, k *key, takeover bool) {
	var twice, dated bool
	f.locked(func() {
		dated = !k.firstSent.IsZero()
		twice = s.ctx.Err() == nil && k.runner != nil && (dated || !k.runner.gone) && (!takeover || !k.unknown)
		if k.runner != nil && k.runner.gone && !dated {
			s = k.runner // Its records may yet come back, so nothing more is promised for this key.
		}
		k.runner, k.unknown = s, false
		f.runs++
	})
	if twice {
		f.fault("a key ran twice (dated: %t, by a takeover: %t):%s", dated, takeover, k.history())
	}
}

func (f *fleet) checkReplay(k *key, found store.Record) {
	var wrong bool
	f.locked(func() {
		wrong = found.State == store.Done && k.runner != nil && !k.runner.gone && !bytes.Equal(found.Data, k.answer)
	})
	if wrong {
		f.fault("a retry got another answer:%s", k.history())
	}
}
