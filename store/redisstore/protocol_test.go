package redisstore_test

import (
	"context"
	"strings"
	"testing"
	"time"

	"github.com/idempotency/idempotency/store"
	"github.com/idempotency/idempotency/store/redisstore"
)

// These tests run on the model and a fake clock, so their times are exact.

func onModel(t *testing.T, name string, test func(*testing.T, *fleet)) {
	t.Run(name, func(t *testing.T) {
		if faults := withFleet(t, func(f *fleet) { test(f.t, f) }); len(faults) > 0 {
			t.Errorf("%d faults, the first of them: %s", len(faults), faults[0])
		}
	})
}

// eachModelLoss gives test a way to lose whatever is written after the call of snapshot.
func eachModelLoss(t *testing.T, test func(t *testing.T, f *fleet, snapshot, lose func())) {
	for name, lose := range map[string]func(*model, dataset){
		"flush":         func(m *model, _ dataset) { m.load(dataset{}) },
		"empty restart": func(m *model, _ dataset) { m.restart(dataset{}) },
		"old snapshot":  (*model).restart,
		"resync":        (*model).resync,
		"clock step":    func(m *model, _ dataset) { m.stepClock(25 * time.Hour) },
	} {
		onModel(t, name, func(t *testing.T, f *fleet) {
			var copied dataset
			test(t, f, func() { copied = f.redis.snapshot() }, func() { lose(f.redis, copied) })
		})
	}
}

func expectAllReplayed(f *fleet, s *server, keys []*key) {
	f.t.Helper()
	if replays := f.callAll(s, keys); replays != len(keys) {
		f.t.Errorf("%d of %d keys were replayed", replays, len(keys))
	}
}

func expectWait(f *fleet, s *server, least, most time.Duration) {
	f.t.Helper()
	if waited := f.awaitNewKey(s); waited < least || waited > most {
		f.t.Errorf("a new key waited %v, want %v to %v", waited, least, most)
	}
}

func readiness(s *server) error {
	_, err := s.store.Get(context.Background(), store.ReadyID)
	return err
}

func TestLinkThatStallsInItsPutBack(t *testing.T) {
	eachModelLoss(t, func(_ *testing.T, f *fleet, snapshot, lose func()) {
		f.perCommand = time.Millisecond
		a, b := f.join(), f.join()
		snapshot()
		keys := f.fill(a, 2000, false)
		lose()
		time.Sleep(1500 * time.Millisecond)
		a.disturb(time.Second, false)
		expectAllReplayed(f, b, keys)
	})
}

func TestNewServerIsNotCountedForOneThatIsCutOff(t *testing.T) {
	eachModelLoss(t, func(_ *testing.T, f *fleet, snapshot, lose func()) {
		a, b := f.join(), f.join()
		snapshot()
		keys := f.fill(a, 500, false)
		a.disturb(2200*time.Millisecond, true)
		lose()
		expectAllReplayed(f, f.join(), keys)
		expectAllReplayed(f, b, keys)
	})
	onModel(t, "and only the snapshot knows of it", func(_ *testing.T, f *fleet) {
		a := f.join()
		copied := f.redis.snapshot()
		keys := f.fill(a, 500, false)
		a.disturb(8*time.Second, true)
		f.redis.restart(copied)
		expectAllReplayed(f, f.join(), keys)
	})
}

func TestDatedKeysOutliveTheirServers(t *testing.T) {
	eachModelLoss(t, func(t *testing.T, f *fleet, snapshot, lose func()) {
		a := f.join()
		snapshot()
		time.Sleep(time.Second)
		keys := f.fill(a, 500, true)
		f.leave(a)
		lose()
		f.callAll(f.join(), keys)
		if f.runs != len(keys) {
			t.Errorf("%d keys had %d runs", len(keys), f.runs)
		}
	})
}

func TestClockThatStepsForward(t *testing.T) {
	onModel(t, "does not shorten an answer's life", func(_ *testing.T, f *fleet) {
		a := f.join()
		keys := f.fill(a, 10, false)
		f.redis.stepClock(fleetTTL - time.Minute)
		time.Sleep(2 * time.Minute)
		expectAllReplayed(f, a, keys)
	})
	onModel(t, "lets nobody take over a claim that only seemed to lapse", func(t *testing.T, f *fleet) {
		a, b, id, claim := f.join(), f.join(), random(), newClaim()
		expectWrite(t, a.store, id, none, claim)
		f.redis.stepClock(90 * time.Minute)
		seen, err := b.store.Get(t.Context(), id)
		if err != nil || seen.Lease > 0 {
			t.Fatalf("the claim has a lease of %v, %v", seen.Lease, err)
		}
		if got, granted := claimFor(t, b.store, id, seen.Version); granted || got.Lease <= 0 {
			t.Errorf("a takeover was granted %t, and met a lease of %v", granted, got.Lease)
		}
	})
}

func TestClockThatStepsBackHoldsNothingUp(t *testing.T) {
	for name, after := range map[string]time.Duration{"with a loss": 0, "in a put-back": 500 * time.Millisecond} {
		onModel(t, name, func(t *testing.T, f *fleet) {
			a := f.join()
			f.join()
			f.redis.load(dataset{})
			time.Sleep(after)
			f.redis.stepClock(-time.Hour)
			expectWait(f, a, 0, 2*time.Second-after)
			must(t, readiness(a))
		})
	}
	onModel(t, "alone", func(t *testing.T, f *fleet) {
		a := f.join()
		time.Sleep(10 * time.Minute)
		before := vouchedSince(t, a.store)
		f.redis.stepClock(-time.Hour)
		expectWait(f, a, 0, 10*time.Millisecond)
		if moved := vouchedSince(t, f.join().store).Sub(before); moved.Abs() > time.Second {
			t.Errorf("the date of the last loss moved by %v", moved)
		}
	})
}

func TestWhoIsWaitedFor(t *testing.T) {
	t.Run("not a server that has left", func(t *testing.T) {
		eachModelLoss(t, func(_ *testing.T, f *fleet, snapshot, lose func()) {
			a, b := f.join(), f.join()
			f.fill(b, 10, false)
			snapshot()
			f.leave(b)
			lose()
			expectWait(f, a, time.Second, 2*time.Second)
		})
	})
	t.Run("a server that has died, for ten seconds", func(t *testing.T) {
		eachModelLoss(t, func(t *testing.T, f *fleet, snapshot, lose func()) {
			a, b := f.join(), f.join()
			snapshot()
			f.kill(b)
			lose()
			time.Sleep(1900 * time.Millisecond)
			must(t, readiness(a))
			time.Sleep(time.Second)
			if err := readiness(a); err == nil || !strings.Contains(err.Error(), "putting back") {
				t.Errorf("while new keys are refused, the readiness check gave %v", err)
			}
			expectWait(f, a, 7*time.Second, 8*time.Second)
			must(t, readiness(a))
		})
	})
	onModel(t, "one server of a large fleet", func(_ *testing.T, f *fleet) {
		concurrently(60, func(int) { f.join() })
		a, b := f.join(), f.join()
		f.leave(f.servers[0])
		keys := f.fill(a, 10, false)
		a.disturb(3*time.Second, true)
		f.redis.load(dataset{})
		expectWait(f, b, 3*time.Second, 4*time.Second)
		expectAllReplayed(f, b, keys)
	})
	onModel(t, "not a server that died long before", func(_ *testing.T, f *fleet) {
		a := f.join()
		f.kill(f.join())
		time.Sleep(11 * time.Second)
		f.redis.restart(f.redis.snapshot())
		expectWait(f, a, time.Second, 2*time.Second)
	})
	onModel(t, "a server that has left, and has then claimed a key for another guard", func(t *testing.T, f *fleet) {
		a, b := f.join(), f.join()
		_, err := a.store.Get(t.Context(), store.LeaveID)
		must(t, err)
		keys := f.fill(a, 10, false)
		a.disturb(5*time.Second, true)
		f.redis.load(dataset{})
		expectAllReplayed(f, b, keys)
	})
	onModel(t, "every server, however long Redis was down", func(_ *testing.T, f *fleet) {
		a, b := f.join(), f.join()
		keys := f.fill(a, 10, false)
		a.disturb(65*time.Second, true)
		b.disturb(time.Minute, true)
		f.redis.restart(dataset{})
		time.Sleep(time.Minute)
		expectAllReplayed(f, b, keys)
	})
}

func TestServerThatComesBackLateStillPutsBack(t *testing.T) {
	onModel(t, "flush", func(_ *testing.T, f *fleet) {
		a, b := f.join(), f.join()
		keys := f.fill(a, 100, false)
		a.disturb(20*time.Second, true)
		f.redis.load(dataset{})
		time.Sleep(20500 * time.Millisecond)
		expectAllReplayed(f, b, keys)
	})
}

func TestFailoverWaitsOnlyForWhatIsMissing(t *testing.T) {
	onModel(t, "with a put-back of ten seconds", func(_ *testing.T, f *fleet) {
		f.perCommand = 2 * time.Millisecond
		a := f.join()
		f.fill(a, 4000, false)
		time.Sleep(time.Second)
		replica := f.redis.snapshot()
		keys := f.fill(a, 100, false)
		f.redis.restart(replica)
		expectWait(f, a, time.Second, 2*time.Second)
		expectAllReplayed(f, a, keys)
	})
}

func TestDateOfALoss(t *testing.T) {
	// outage returns a moment in the middle of it.
	outage := func(f *fleet, from dataset) (during time.Time) {
		f.redis.change(func() { f.redis.down = true })
		time.Sleep(3 * time.Second)
		f.redis.restart(from)
		return time.Now().Add(-2900 * time.Millisecond)
	}
	onModel(t, "is the start of an outage that every server outlives, however late it finds the new master", func(t *testing.T, f *fleet) {
		a, b := f.join(), f.join()
		before := vouchedSince(t, a.store)
		b.disturb(7*time.Second, true)
		during := outage(f, dataset{})
		for _, s := range []*server{a, b, f.join()} {
			if since := vouchedSince(t, s.store); !since.After(before) || since.After(during) {
				t.Errorf("it moved by %v, to %v after the outage had begun", since.Sub(before), since.Sub(during))
			}
		}
	})
	for name, survives := range map[string]bool{"covers a server that wrote later and died": true, "covers a loss that no server outlives": false} {
		onModel(t, name, func(t *testing.T, f *fleet) {
			a, b := f.join(), f.join()
			copied := f.redis.snapshot()
			a.disturb(2*time.Second, true)
			time.Sleep(time.Second)
			written := time.Now()
			f.fill(b, 1, false)
			f.kill(b)
			outage(f, copied)
			if !survives {
				f.kill(a)
				a = f.join()
			}
			if since := vouchedSince(t, a.store); since.Before(written) {
				t.Errorf("it is %v before a write that was lost", written.Sub(since))
			}
		})
	}
	onModel(t, "stays when no server runs for a week", func(t *testing.T, f *fleet) {
		a := f.join()
		before := vouchedSince(t, a.store)
		f.kill(a)
		time.Sleep(7 * 24 * time.Hour)
		if moved := vouchedSince(t, f.join().store).Sub(before); moved.Abs() > 10*time.Millisecond {
			t.Errorf("it moved by %v", moved)
		}
	})
}

func TestUnknownClaimsThatLastAMonth(t *testing.T) {
	// unknown also returns a snapshot from while the claim was running.
	unknown := func(t *testing.T, f *fleet, s *server, id store.ID) (store.Record, dataset) {
		claim := newClaim()
		expectWrite(t, s.store, id, none, claim)
		running := f.redis.snapshot()
		last := store.Record{State: store.Held, Version: store.Version{Owner: claim.Version.Owner, Rev: 2}, TTL: 30 * fleetTTL, Data: []byte("why")}
		expectWrite(t, s.store, id, claim.Version, last)
		return last, running
	}
	onModel(t, "replace their own running claim from a snapshot", func(t *testing.T, f *fleet) {
		a, id := f.join(), random()
		last, running := unknown(t, f, a, id)
		f.redis.restart(running)
		f.awaitNewKey(a)
		if got, err := a.store.Get(t.Context(), id); err != nil || !got.Is(last) || got.Lease > 0 || got.TTL < 29*fleetTTL {
			t.Errorf("the key is back as %+v, %v", got, err)
		}
	})
	onModel(t, "do not come back once another server's answer has expired", func(t *testing.T, f *fleet) {
		a, b, settled, open := f.join(), f.join(), random(), random()
		last, _ := unknown(t, f, a, open)
		claim, _ := unknown(t, f, a, settled)
		answer := newAnswer(10)
		answer.TTL = 2 * time.Minute
		expectWrite(t, b.store, settled, claim.Version, answer)
		time.Sleep(3 * time.Minute)
		f.redis.load(dataset{})
		f.awaitNewKey(a)
		expectGet(t, a.store, settled, store.Record{})
		expectGet(t, a.store, open, last)
	})
}

func TestIdleCostIsLowAndFlat(t *testing.T) {
	for name, stores := range map[string]int{"one store": 1, "a hundred": 100} {
		onModel(t, name, func(t *testing.T, f *fleet) {
			concurrently(stores, func(int) { f.join() })
			var before, after int
			f.redis.change(func() { before = f.redis.commands })
			time.Sleep(20 * time.Second)
			f.redis.change(func() { after = f.redis.commands })
			if rate := (after - before) / 20 / stores; rate >= 25 || rate == 0 {
				t.Errorf("each store makes Redis run %d commands a second", rate)
			}
		})
	}
}

func TestPutBackSince(t *testing.T) {
	for name, tc := range map[string]struct {
		meanwhile func(f *fleet, other *server)
		allBack   bool
	}{
		"every server puts back":     {func(f *fleet, other *server) { f.fill(other, 10, false) }, true},
		"a server has left":          {(*fleet).leave, false},
		"a server has died":          {(*fleet).kill, false},
		"a server has had no room":   {func(f *fleet, other *server) { f.fill(other, 600, false) }, false},
		"a server has come and gone": {func(f *fleet, _ *server) { f.leave(f.join()) }, false},
	} {
		t.Run(name, func(t *testing.T) {
			eachModelLoss(t, func(t *testing.T, f *fleet, snapshot, lose func()) {
				f.options = []redisstore.Option{redisstore.WithPutBackMemory(64 << 10)}
				a, other := f.join(), f.join()
				time.Sleep(time.Second)
				snapshot()
				began := time.Now()
				time.Sleep(time.Second)
				tc.meanwhile(f, other)
				lose()
				f.awaitNewKey(a)
				for _, s := range []*server{a, f.join()} {
					k := f.fill(s, 1, false)[0]
					found := k.puts[0].found
					if !began.Before(found.VouchedSince) || found.PutBackSince.Before(began) != tc.allBack {
						t.Errorf("VouchedSince is %v after the snapshot, and PutBackSince %v", found.VouchedSince.Sub(began), found.PutBackSince.Sub(began))
					}
				}
			})
		})
	}
}
