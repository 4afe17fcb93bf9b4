package redisstore_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"runtime"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/alicebob/miniredis/v2"
	"github.com/redis/go-redis/v9"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/batch"
	"github.com/idempotency/idempotency/internal/dev/servers"
	"github.com/idempotency/idempotency/internal/dev/servers/servertest"
	"github.com/idempotency/idempotency/store"
	"github.com/idempotency/idempotency/store/redisstore"
)

// marker pins its key's name, on which stores of all releases must agree.
const marker = "idem:marker:0"

// lossTest is for a test that mostly waits for a put-back to end.
func lossTest(t *testing.T) {
	servertest.Slow(t, "waits out a put-back")
	t.Parallel()
}

func flush(t *testing.T, r *servers.Redis) { must(t, r.Do("FLUSHALL").Err()) }

func restart(t *testing.T, r *servers.Redis) {
	r.Kill()
	must(t, r.Restart())
}

// claimFor returns the result of a claim, however long it has to be tried.
func claimFor(t *testing.T, s store.Store, id store.ID, old store.Version) (got store.Record, granted bool) {
	t.Helper()
	claim := newClaim()
	waitUntil(t, "a claim is decided", func() bool {
		var err error
		got, err = s.Put(t.Context(), id, old, claim)
		return err == nil
	})
	return got, got.Is(claim)
}

func vouchedSince(t *testing.T, s store.Store) time.Time {
	t.Helper()
	got, granted := claimFor(t, s, random(), none)
	if !granted {
		t.Fatalf("a new key was refused by state %d", got.State)
	}
	return got.VouchedSince
}

// deafen returns a client whose heartbeats fail while the flag is set, so that a
// test decides which store notices a loss first, and how.
func deafen(t *testing.T, addr string) (*redis.Client, *atomic.Bool) {
	rdb, deaf := connect(t, addr), new(atomic.Bool)
	rdb.AddHook(hook(func(_ context.Context, cmds []redis.Cmder, next func() error) error {
		if isHeartbeat(cmds) && deaf.Load() {
			return errors.New("deaf")
		}
		return next()
	}))
	return rdb, deaf
}

// eachLoss runs test with each way to lose what was written after snapshot.
func eachLoss(t *testing.T, test func(t *testing.T, r *servers.Redis, snapshot, lose func())) {
	lossTest(t)
	t.Run("flush", func(t *testing.T) {
		t.Parallel()
		r := servertest.Redis(t)
		test(t, r, func() {}, func() { flush(t, r) })
	})
	t.Run("empty restart", func(t *testing.T) {
		t.Parallel()
		r := servertest.Redis(t)
		test(t, r, func() {}, func() { restart(t, r) })
	})
	t.Run("old snapshot", func(t *testing.T) {
		t.Parallel()
		eachServer(t, func(t *testing.T, r *servers.Redis) {
			test(t, r, func() { must(t, r.Do("SAVE").Err()) }, func() { restart(t, r) })
		})
	})
}

func TestEveryKindOfRecordIsPutBack(t *testing.T) {
	eachLoss(t, func(t *testing.T, r *servers.Redis, snapshot, lose func()) {
		a, b := open(t, connect(t, r.Addr)), open(t, connect(t, r.Addr))
		lapsed := func() store.Record {
			claim := newClaim()
			claim.Lease = 0
			return claim
		}
		type history struct {
			id            store.ID
			before, after store.Record
		}
		var keys []history
		for _, before := range []func() store.Record{func() store.Record { return store.Record{} }, newRelease, lapsed} {
			for _, after := range []store.Record{newAnswer(10), newAnswer(batch.Large + 1), newClaim(), lapsed()} {
				k := history{random(), before(), after}
				if keys = append(keys, k); k.before.State != store.Absent {
					expectWrite(t, b, k.id, none, k.before)
				}
			}
		}
		snapshot()
		for _, k := range keys {
			claim := newClaim()
			expectWrite(t, a, k.id, k.before.Version, claim)
			if k.after.State == store.Held {
				k.after.Version.Owner = claim.Version.Owner
			}
			expectWrite(t, a, k.id, claim.Version, k.after)
		}
		lose()

		// Each retry goes to the other store, and takes over what the snapshot shows.
		concurrently(len(keys), func(i int) {
			k := keys[i]
			got, granted := claimFor(t, b, k.id, k.before.Version)
			if granted && k.before.State == store.Held && k.after.State == store.Held && k.after.Lease == 0 {
				return // Both stores had an unknown claim for it, and either may be taken over.
			}
			if granted || got.State != k.after.State || !bytes.Equal(got.Data, k.after.Data) || got.Lease > 0 != (k.after.Lease > 0) {
				t.Errorf("key %d was granted %t, and is in state %d with lease %v", i, granted, got.State, got.Lease)
			}
			if got, err := b.Get(t.Context(), k.id); err != nil || got.TTL > k.after.TTL || got.TTL < k.after.TTL-5*time.Minute {
				t.Errorf("key %d has %v of its %v left, %v", i, got.TTL, k.after.TTL, err)
			}
		})
	})
}

func TestClaimItselfNoticesALoss(t *testing.T) {
	eachLoss(t, func(t *testing.T, r *servers.Redis, snapshot, lose func()) {
		rdb, deaf := deafen(t, r.Addr)
		s, id := open(t, rdb), random()
		snapshot()
		expectWrite(t, s, id, none, newAnswer(10))
		deaf.Store(true)
		time.Sleep(100 * time.Millisecond) // for a heartbeat that is under way
		lose()
		must(t, rdb.Ping(t.Context()).Err())
		if got, err := s.Put(t.Context(), id, none, newClaim()); err == nil && got.State != store.Done {
			t.Error("a claim was granted with no check for a loss")
		}
	})
}

func TestStoreThatStartsAfterALossWaits(t *testing.T) {
	eachLoss(t, func(t *testing.T, r *servers.Redis, snapshot, lose func()) {
		rdb, deaf := deafen(t, r.Addr)
		a, id, answer := open(t, rdb), random(), newAnswer(10)
		snapshot()
		expectWrite(t, a, id, none, answer)
		deaf.Store(true)
		time.Sleep(100 * time.Millisecond)
		lose()
		// This leaves New no time to wait, so the claim has to.
		ctx, cancel := context.WithTimeout(t.Context(), 400*time.Millisecond)
		defer cancel()
		b, err := redisstore.New(ctx, connect(t, r.Addr), quiet)
		if err != nil {
			t.Skipf("the machine is too slow: %v", err)
		}
		deaf.Store(false)
		expectPut(t, b, id, none, newClaim(), answer)
	})
}

// Between the loss and the put-back, another store's claim gets into Redis.
func TestOwnerWritesOverAClaimMadeTooEarly(t *testing.T) {
	lossTest(t)
	r := servertest.Redis(t)
	rdb, deaf := deafen(t, r.Addr)
	a, b := open(t, rdb), open(t, connect(t, r.Addr))
	id, claim, early, answer := random(), newClaim(), newClaim(), newAnswer(10)
	expectWrite(t, a, id, none, claim)
	deaf.Store(true)
	time.Sleep(100 * time.Millisecond)
	flush(t, r)
	expectWrite(t, peek(t, r.Addr), id, none, early)
	deaf.Store(false)
	expectWrite(t, a, id, claim.Version, answer)
	expectPut(t, b, id, none, early, answer)
}

func TestCreatedAnswerBeatsOneMadeTooEarly(t *testing.T) {
	lossTest(t)
	r := servertest.Redis(t)
	a, b, id, first := open(t, connect(t, r.Addr)), open(t, connect(t, r.Addr)), random(), newAnswer(40)
	expectWrite(t, a, id, none, first)
	flush(t, r)
	expectPut(t, b, id, none, newAnswer(40), first)
}

func TestFalseAlarmChangesNothing(t *testing.T) {
	lossTest(t)
	r := servertest.Redis(t)
	a, b := open(t, connect(t, r.Addr)), open(t, connect(t, r.Addr))
	unknown := newClaim()
	unknown.Lease = -time.Second
	want := map[store.ID]store.Record{}
	for _, next := range []store.Record{newRelease(), newClaim(), newAnswer(10)} {
		id := random()
		expectWrite(t, a, id, none, unknown)
		expectWrite(t, b, id, unknown.Version, next)
		want[id] = next
	}
	time.Sleep(time.Second) // for a's heartbeat to show that Redis has its claims
	must(t, r.Do("SAVE").Err())
	restart(t, r)
	vouchedSince(t, a)
	for id, record := range want {
		expectGet(t, b, id, record)
	}
}

func TestALostIndexIsPutBack(t *testing.T) {
	lossTest(t)
	r := servertest.Redis(t)
	s := open(t, connect(t, r.Addr))
	id, unknown := random(), newClaim()
	unknown.Lease, unknown.Indexed = -time.Second, true
	expectWrite(t, s, id, none, unknown)
	expectWrite(t, s, random(), none, newClaim())
	flush(t, r)
	waitUntil(t, "the index has that claim alone", func() bool {
		page, err := s.Scan(t.Context(), store.Query{HeldOnly: true, Indexed: true, Limit: 10})
		return err == nil && len(page.Entries) == 1 && page.Entries[0].ID == id
	})
}

func TestLostScriptsAndAFirstReplicaAreNoLoss(t *testing.T) {
	r := servertest.Redis(t)
	s := open(t, connect(t, r.Addr))
	before := vouchedSince(t, s)
	must(t, r.Do("SCRIPT", "FLUSH").Err())
	replicate(t, r) // which gives the master a new replication ID
	if after := vouchedSince(t, s); !after.Equal(before) {
		t.Errorf("the store vouches for %v less", after.Sub(before))
	}
}

// In each of these the process, its scripts and its marker all stay.
func TestGoingBackwardsInOneProcessIsNoticed(t *testing.T) {
	lossTest(t)
	follow := func(t *testing.T, replica, master *servers.Redis) {
		host, port, _ := strings.Cut(master.Addr, ":")
		must(t, replica.Do("REPLICAOF", host, port).Err())
		waitUntil(t, "the replica has the master's data", func() bool {
			status, _ := replica.Info("master_link_status")
			return status == "up"
		})
		must(t, replica.Do("REPLICAOF", "NO", "ONE").Err())
	}
	for name, copyData := range map[string]func(*testing.T, *servers.Redis) (goBack func()){
		// A failover and back comes to the same.
		"a backup is restored with REPLICAOF": func(t *testing.T, r *servers.Redis) func() {
			backup := servertest.Redis(t)
			follow(t, backup, r)
			return func() { follow(t, r, backup) }
		},
		"a snapshot is loaded": func(t *testing.T, r *servers.Redis) func() {
			must(t, r.Do("SAVE").Err())
			return func() { must(t, r.Do("DEBUG", "RELOAD", "NOSAVE").Err()) }
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r := servertest.Redis(t, "--enable-debug-command", "local")
			a, b := open(t, connect(t, r.Addr)), open(t, connect(t, r.Addr))
			goBack := copyData(t, r)
			before := vouchedSince(t, b)
			ids, answers := callMany(t, a, 1000)
			vouchedSince(t, b)
			goBack()
			if got, _ := claimFor(t, b, ids[0], none); !got.Is(answers[0]) {
				t.Fatalf("a retry met state %d", got.State)
			}
			if !vouchedSince(t, b).After(before) {
				t.Error("the loss was not dated")
			}
			expectReplays(t, b, ids, answers)
		})
	}
}

func TestNewLeavesNothingBehind(t *testing.T) {
	r := servertest.Redis(t)
	traces := func() string {
		for range 10 {
			rdb := connect(t, r.Addr)
			s := open(t, rdb)
			vouchedSince(t, s)
			_, err := s.Get(t.Context(), store.LeaveID)
			must(t, errors.Join(err, rdb.Close()))
		}
		scripts, err := r.Info("number_of_cached_scripts")
		must(t, err)
		return fmt.Sprint(scripts, " scripts and ", r.Do("HLEN", marker).Val(), " fields")
	}
	if before, after := traces(), traces(); before != after {
		t.Errorf("ten stores left %s, and twenty %s", before, after)
	}
}

// The first server of an upgrade finds no marker of its own kind.
func TestUpgradeIsNoLoss(t *testing.T) {
	oldRecord := func(t *testing.T, r *servers.Redis) { must(t, r.Do("SET", redisKey(random()), "D", "EX", 3600).Err()) }
	oldMarker := func(t *testing.T, r *servers.Redis, run string) {
		must(t, r.Do("HSET", "idem:epoch:0", "epoch", "e", "run", run, "began", time.Now().Add(-time.Hour).UnixMilli()).Err())
	}
	for name, tc := range map[string]struct {
		history func(*testing.T, *servers.Redis)
		age     time.Duration
	}{
		"an empty Redis":    {func(*testing.T, *servers.Redis) {}, 0},
		"the first release": {oldRecord, 24 * time.Hour},
		"the first release, and a flush": {func(t *testing.T, r *servers.Redis) {
			flush(t, r)
			oldRecord(t, r)
		}, 0},
		"an older marker": {func(t *testing.T, r *servers.Redis) {
			run, err := r.Info("run_id")
			must(t, err)
			oldMarker(t, r, run)
			oldRecord(t, r)
		}, time.Hour},
		"an older marker from another process": {func(t *testing.T, r *servers.Redis) { oldMarker(t, r, "other") }, 0},
	} {
		t.Run(name, func(t *testing.T) {
			r := servertest.Redis(t)
			tc.history(t, r)
			rdb := editInfo(connect(t, r.Addr), func(info map[string]map[string]string) { info["Server"]["uptime_in_seconds"] = "86401" })
			for _, s := range []store.Store{open(t, rdb), open(t, connect(t, r.Addr))} {
				if age := time.Since(vouchedSince(t, s)).Round(10 * time.Minute); age != tc.age {
					t.Errorf("a store vouches for %v, want %v", age, tc.age)
				}
			}
		})
	}
}

func TestRestartIsNoticedWithoutInfo(t *testing.T) {
	lossTest(t)
	r := servertest.Redis(t, "--rename-command", "INFO", "")
	s, id, answer := open(t, connect(t, r.Addr), redisstore.WithEvictionRisk()), random(), newAnswer(10)
	must(t, r.Do("SAVE").Err())
	expectWrite(t, s, id, none, answer)
	restart(t, r)
	if got, _ := claimFor(t, s, id, none); !got.Is(answer) {
		t.Errorf("a retry met state %d", got.State)
	}
}

func TestSecondLossDuringThePutBack(t *testing.T) {
	lossTest(t)
	r := servertest.Redis(t)
	rdb := connect(t, r.Addr)
	var pages atomic.Int64
	var repairing atomic.Bool
	rdb.AddHook(hook(func(_ context.Context, cmds []redis.Cmder, next func() error) error {
		if repairing.Load() && strings.Contains(cmds[0].String(), "(record)") && pages.Add(1) == 5 {
			r.Do("FLUSHALL")
		}
		return next()
	}))
	a, b := open(t, rdb), open(t, connect(t, r.Addr))
	ids, answers := callMany(t, a, 5000)
	repairing.Store(true)
	flush(t, r)
	expectReplays(t, b, ids[:1], answers)
	vouchedSince(t, b)
	expectReplays(t, b, ids, answers)
	if pages.Load() < 5 {
		t.Error("there was no second loss")
	}
}

func TestEvictionThatIsSwitchedOnLater(t *testing.T) {
	lossTest(t)
	for name, rules := range map[string]string{"with CONFIG": "~* +@all", "without CONFIG": "~* +@all -config"} {
		t.Run(name, func(t *testing.T) {
			r := servertest.Redis(t)
			var log logBuffer
			s := open(t, asUser(t, r, rules), log.option())
			ids, answers := callMany(t, s, 2000)
			// These expire first, so they are evicted and the marker is not.
			must(t, r.Do("SET", "ballast", strings.Repeat("x", 1<<20)).Err())
			used, err := r.Info("used_memory")
			must(t, err)
			must(t, r.Do("CONFIG", "SET", "maxmemory-policy", "volatile-ttl", "maxmemory", used).Err())
			r.Do("SET", "more", strings.Repeat("x", 50<<10))

			var refused int
			for i, id := range ids {
				switch got, err := s.Put(t.Context(), id, none, newClaim()); {
				case err != nil && strings.Contains(err.Error(), "volatile-ttl"):
					refused++
				case err != nil || !got.Is(answers[i]):
					t.Fatalf("a retry met state %d, %v", got.State, err)
				}
			}
			if refused == 0 || refused == len(ids) || strings.Count(log.String(), "new keys are refused") != 1 {
				t.Errorf("%d of %d retries were refused, and the log is:\n%s", refused, len(ids), &log)
			}

			must(t, r.Do("CONFIG", "SET", "maxmemory-policy", "noeviction", "maxmemory", 0).Err())
			vouchedSince(t, s)
			expectReplays(t, s, ids, answers)
		})
	}
}

type logBuffer struct {
	mu   sync.Mutex
	text strings.Builder
}

func (b *logBuffer) Write(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.text.Write(p)
}

func (b *logBuffer) String() string {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.text.String()
}

func (b *logBuffer) option() redisstore.Option {
	return redisstore.WithLogger(slog.New(slog.NewTextHandler(b, nil)))
}

func TestLossIsLoggedAndToldOnce(t *testing.T) {
	lossTest(t)
	r := servertest.Redis(t)
	var log logBuffer
	s := open(t, connect(t, r.Addr), log.option(), redisstore.WithPutBackMemory(1<<20))
	huge := random()
	expectWrite(t, s, random(), none, newClaim())
	expectWrite(t, s, random(), none, newAnswer(10))
	expectWrite(t, s, random(), none, newAnswer(10))
	expectWrite(t, s, huge, none, newAnswer(1<<20))
	if log.String() != "" {
		t.Errorf("a first start logged %s", &log)
	}
	flush(t, r)
	waitUntil(t, "the loss is logged, with no call", func() bool { return log.String() != "" })
	if got := log.String(); !strings.Contains(got, "flushed") || !strings.Contains(got, "answers=2 identities=1 claims=1") {
		t.Errorf("the log is %s", got)
	}

	var told []error
	for range 2 {
		rec, err := s.Put(t.Context(), random(), none, newClaim())
		must(t, err)
		for _, n := range rec.Notices {
			if n.Kind == store.RecordsLost {
				told = append(told, n.Err)
			}
		}
	}
	expectPut(t, s, huge, none, newClaim(), store.Record{State: store.Done})
	if len(told) != 1 || !strings.Contains(told[0].Error(), "2 answers, 1 identities and 1 claims") {
		t.Errorf("observers were told %v", told)
	}
}

func TestMemoryIsBounded(t *testing.T) {
	servertest.Slow(t, "overfills the write log")
	const limit, keys = 2 << 20, 30_000
	r := servertest.Redis(t)
	s := open(t, connect(t, r.Addr), redisstore.WithPutBackMemory(limit))
	callMany(t, s, 500) // opens the connections
	running, claim, id := random(), newClaim(), random()
	expectWrite(t, s, running, none, claim)
	connections := func() int {
		text, err := r.Info("connected_clients")
		must(t, err)
		n, err := strconv.Atoi(text)
		must(t, err)
		return n
	}
	opened, before := connections(), liveHeap()
	for round := range keys / 300 {
		// Answers, and claims that nobody settles, beside one that is renewed.
		concurrently(100, func(int) {
			for _, next := range []store.Record{newAnswer(200), newAnswer(200), newClaim()} {
				if _, err := s.Put(t.Context(), random(), none, next); err != nil {
					t.Error(err)
				}
			}
		})
		old := claim.Version
		claim.Version.Rev++
		expectWrite(t, s, running, old, claim)
		if round == 50 {
			expectWrite(t, s, id, none, newAnswer(200))
		}
	}
	// The driver may have opened more connections, each with two buffers.
	buffers := (1 + connections() - opened) * 2 * redis.DefaultPipelineBufferSize
	if grown := liveHeap() - before; grown > limit+buffers || grown < limit/2 {
		t.Errorf("the heap grew by %d bytes, with a limit of %d", grown, limit)
	}

	newest, answer := random(), newAnswer(200)
	expectWrite(t, s, newest, none, answer)
	flush(t, r)
	expectPut(t, s, newest, none, newClaim(), answer)
	expectPut(t, s, running, none, newClaim(), claim)
	expectPut(t, s, id, none, newClaim(), store.Record{State: store.Done})
}

func TestTestsCanFlushRedisToReuseKeys(t *testing.T) {
	m, r := miniredis.RunT(t), servertest.Redis(t)
	for addr, flush := range map[string]func(){m.Addr(): m.FlushAll, r.Addr: func() { flush(t, r) }} {
		s, err := redisstore.New(t.Context(), connect(t, addr), redisstore.WithPutBackMemory(0), quiet)
		must(t, err)
		id := random()
		for range 3 {
			expectWrite(t, s, id, none, newAnswer(10))
			flush()
		}
	}
}

func TestFirstCallsOnMiniredisAreNotOlderThanIt(t *testing.T) {
	s, err := redisstore.New(t.Context(), connect(t, miniredis.RunT(t).Addr()))
	must(t, err)
	guard, err := idempotency.New(s, idempotency.SharedScope)
	must(t, err)
	defer func() { must(t, guard.Close(t.Context())) }()
	runs := 0
	op := idempotency.Operation{Scope: "shop", Name: "/orders/ship", Key: "k", FirstSent: time.Now()}
	_, err = idempotency.Do(t.Context(), guard, op, func(context.Context) (int, error) { runs++; return runs, nil })
	if err != nil || runs != 1 {
		t.Errorf("the call ran %d times, and got %v", runs, err)
	}
}

func TestFirstStartRefusesNothing(t *testing.T) {
	lossTest(t)
	r := servertest.Redis(t)
	s, err := redisstore.New(t.Context(), connect(t, r.Addr))
	must(t, err)
	if open, err := r.Do("HEXISTS", marker, "lost").Bool(); !open {
		t.Errorf("New returned before claims are granted, %v", err)
	}
	expectWrite(t, s, random(), none, newClaim())
}

func TestHeartbeatStops(t *testing.T) {
	lossTest(t)
	for name, end := range map[string]func(*redis.Client, store.Store) store.Store{
		"with the client": func(rdb *redis.Client, s store.Store) store.Store { _ = rdb.Close(); return s },
		"with the store":  func(*redis.Client, store.Store) store.Store { return nil },
	} {
		t.Run(name, func(t *testing.T) {
			var commands atomic.Int64
			rdb := connect(t, servertest.Redis(t).Addr)
			rdb.AddHook(hook(func(_ context.Context, _ []redis.Cmder, next func() error) error {
				commands.Add(1)
				return next()
			}))
			s, err := redisstore.New(t.Context(), rdb)
			must(t, err)
			kept := end(rdb, s)
			waitUntil(t, "a second passes with no command", func() bool {
				runtime.GC()
				before := commands.Load()
				time.Sleep(time.Second)
				return commands.Load() == before
			})
			runtime.KeepAlive(kept)
		})
	}
}

func TestPutBackOnAFullServer(t *testing.T) {
	lossTest(t)
	r := servertest.Redis(t)
	s, small, large, answer := open(t, connect(t, r.Addr)), random(), random(), newAnswer(10)
	expectWrite(t, s, small, none, answer)
	expectWrite(t, s, large, none, newAnswer(batch.Large+1))
	setFull(t, r)
	flush(t, r)
	waitUntil(t, "both are put back", func() bool { return len(scanAll(t, s)) == 2 })
	expectPut(t, s, small, none, newClaim(), answer)
	expectPut(t, s, large, none, newClaim(), store.Record{State: store.Done})
}

func TestReleasedClaimIsNotPutBack(t *testing.T) {
	lossTest(t)
	s, p, r := proxied(t, &redis.Options{MaxRetries: -1})
	id, claim, release := random(), newClaim(), newRelease()
	release.Version.Owner = claim.Version.Owner
	expectWrite(t, s, id, none, claim)
	p.LoseNextReply(redisKey(id))
	if _, err := s.Put(t.Context(), id, claim.Version, release); err == nil {
		t.Fatal("the release was acknowledged")
	}
	flush(t, r)
	if got, granted := claimFor(t, s, id, none); !granted {
		t.Errorf("a retry met state %d", got.State)
	}
}

// lapsedAgo is a claim whose lease ended that long ago.
func lapsedAgo(d time.Duration) store.Record {
	claim := newClaim()
	claim.Lease = -d
	return claim
}

func TestPutBackLeavesAnUnknownKeyWithItsLastAttempt(t *testing.T) {
	lossTest(t)
	r := servertest.Redis(t)
	a, b := open(t, connect(t, r.Addr)), open(t, connect(t, r.Addr))
	write := func(s store.Store, id store.ID, old store.Version, next store.Record) store.Record {
		_, err := s.Put(t.Context(), id, old, next)
		must(t, err)
		return next
	}
	want := map[store.ID]store.Token{}
	for _, stores := range [][2]store.Store{{a, b}, {b, a}} {
		// Each store has an attempt in its memory.
		id := random()
		first := write(stores[0], id, none, lapsedAgo(time.Minute))
		want[id] = write(stores[1], id, first.Version, lapsedAgo(time.Second*30)).Version.Owner

		// A takeover is given back after it has been replaced.
		id = random()
		first = write(stores[0], id, none, lapsedAgo(time.Minute))
		takeover := write(stores[1], id, first.Version, newClaim())
		write(stores[0], id, takeover.Version, first)
		first.Version.Rev++
		write(stores[1], id, takeover.Version, first)
		want[id] = first.Version.Owner
	}

	flush(t, r)
	vouchedSince(t, a)
	for id, owner := range want {
		if got, err := a.Get(t.Context(), id); err != nil || got.Version.Owner != owner {
			t.Errorf("a key is back with owner %x (%v), want %x", got.Version.Owner, err, owner)
		}
	}
}
