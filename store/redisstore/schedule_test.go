package redisstore_test

import (
	"context"
	"flag"
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"
	"time"

	"github.com/idempotency/idempotency/internal/skip"
	"github.com/idempotency/idempotency/internal/wait"
	"github.com/idempotency/idempotency/store/redisstore"
)

var (
	schedules = flag.Uint64("schedules", 24, "how many seeded schedules TestSchedules runs")
	firstSeed = flag.Uint64("first-seed", 1, "the seed of the first schedule")
)

// schedule disturbs a fleet under load with seeded events that overlap. The seed fixes
// the dice for the events, but not how the goroutines interleave.
//
// It keeps to the assumptions in doc.go: some server that has been in
// touch for a while always stays so, unless all stop together, and a loss that leaves
// no lasting sign is not hidden by another before that server's next heartbeat.
type schedule struct {
	*fleet
	rng    *rand.Rand
	load   context.Context
	copies []dataset // snapshots, backups and replicas that lag
	// steady is when Redis last came up, stepped its clock or was copied.
	steady time.Time
	since  map[*server]time.Time // when each server began to take calls
	events []string
}

func runSchedule(f *fleet, seed uint64) (events []string) {
	load, stop := context.WithCancel(context.Background())
	s := &schedule{fleet: f, rng: rand.New(rand.NewPCG(seed, 0)), load: load, since: map[*server]time.Time{}}
	f.perCommand = s.upTo(6 * time.Millisecond)
	for i := range 3 {
		server := f.join()
		f.fill(server, 150, i == 0)
		s.copies = append(s.copies, f.redis.snapshot())
		f.work.Go(func() { s.serve(server) })
	}
	for range 25 {
		time.Sleep(s.upTo([]time.Duration{50 * time.Millisecond, time.Second, 4 * time.Second}[s.rng.IntN(3)]))
		at := time.Now().Format(clockFormat)
		if event := s.disturb(); event != "" {
			s.events = append(s.events, at+" "+event)
		}
	}
	time.Sleep(15 * time.Second)
	stop()
	f.work.Wait()
	last := f.join()
	f.awaitNewKey(last)
	f.callAll(last, f.keys)
	return s.events
}

func (s *schedule) upTo(d time.Duration) time.Duration { return time.Duration(s.rng.Int64N(int64(d))) }

// serve makes calls on a server: new keys of each kind, and retries of recent and of old ones.
func (s *schedule) serve(server *server) {
	s.locked(func() { s.since[server] = time.Now() })
	for wait.Sleep(s.load, rand.N(120*time.Millisecond)) == nil && server.ctx.Err() == nil {
		var k *key
		switch kind := rand.N(9); kind {
		case 0, 1, 2:
			k = s.newKey(kind == 0, kind == 1)
		case 3, 4, 5, 6:
			s.locked(func() { k = s.keys[len(s.keys)-1-rand.N(12)] })
		default:
			s.locked(func() { k = s.keys[rand.N(len(s.keys))] })
		}
		end := []ending{answers, answers, answers, breaks, doesNothing}[rand.N(5)]
		if k.rerun && rand.N(2) == 0 {
			end = breaks
		}
		s.work.Go(func() { _, _ = s.call(server, k, end, max(rand.N(3)*2-1, 0)) })
	}
}

// living returns the servers that have not stopped, and those of them that have been in touch for a while.
func (s *schedule) living() (all, settled []*server) {
	s.locked(func() {
		for _, server := range s.servers {
			if server.ctx.Err() != nil {
				continue
			}
			all = append(all, server)
			if since, ok := s.since[server]; ok && !server.gone && min(time.Since(since), server.healthyFor()) > 1500*time.Millisecond {
				settled = append(settled, server)
			}
		}
	})
	return all, settled
}

func (s *schedule) startServer() {
	server := s.add()
	s.work.Go(func() { s.serve(s.start(server)) })
}

// disturb makes one event, and names it. It returns "" if the one that it drew does not fit.
func (s *schedule) disturb() string {
	var down bool
	s.redis.change(func() { down = s.redis.down })
	if s.rng.IntN(2) == 0 {
		return s.disturbServers(down)
	}
	if down {
		return ""
	}
	return s.disturbRedis()
}

func (s *schedule) disturbServers(down bool) string {
	all, settled := s.living()
	kind, length := s.rng.IntN(12), s.upTo(6*time.Second)
	switch {
	case kind < 2 && len(all) < 6:
		s.startServer()
		return "a server starts"
	case kind == 2:
		for _, server := range all {
			s.kill(server)
		}
		s.startServer()
		s.startServer()
		return "all servers are replaced"
	case len(settled) < 2 || down && kind < 6:
		return ""
	}
	server := settled[s.rng.IntN(len(settled))]
	name := fmt.Sprint("server ", server.number)
	switch kind {
	case 3:
		s.kill(server)
		return name + " dies"
	case 4:
		s.locked(func() { server.gone = true })
		s.work.Go(func() { s.leave(server) })
		return name + " leaves"
	case 5:
		s.locked(func() { server.gone = true })
		length += 9 * time.Second
	}
	server.disturb(length, kind%2 == 0)
	return fmt.Sprintf("%s is out of reach for %v (cut: %t)", name, length, kind%2 == 0)
}

func (s *schedule) disturbRedis() string {
	m := s.redis
	all, settled := s.living()
	calm := time.Since(s.steady) > 1500*time.Millisecond
	older, outage := s.copies[max(len(s.copies)-1-s.rng.IntN(3), 0)], s.upTo(3*time.Second)
	crash := func(from dataset) {
		m.change(func() { m.down = true })
		s.steady = time.Now().Add(outage)
		time.AfterFunc(outage, func() { m.restart(from) })
	}
	switch kind := s.rng.IntN(13); {
	case kind == 0:
		m.load(dataset{})
		return "FLUSHALL"
	case kind == 1:
		crash(dataset{})
		return fmt.Sprint("an empty restart after ", outage)
	case kind == 2:
		crash(older)
		return fmt.Sprint("a restart from a snapshot after ", outage)
	case kind == 3:
		m.change(func() { m.down = true })
		crash(m.snapshot())
		return fmt.Sprint("a restart with AOF after ", outage)
	case kind == 4:
		replica := m.snapshot()
		time.Sleep(s.upTo(400 * time.Millisecond))
		crash(replica)
		return fmt.Sprint("a failover after ", outage)
	case kind == 5:
		m.resync(older)
		return "a restore with REPLICAOF"
	case kind == 6 && calm && len(all) == len(settled):
		m.load(older)
		time.Sleep(time.Second)
		return "a reload of older data in the same process"
	case kind == 7 && len(settled) > 0:
		m.evict()
		time.AfterFunc(outage, func() { m.change(func() { m.evicting = false }) })
		time.Sleep(time.Second)
		return fmt.Sprint("eviction for ", outage)
	case kind >= 8 && kind <= 9 && calm:
		step := []time.Duration{25 * time.Hour, 25 * time.Hour, 90 * time.Second, -time.Hour, -time.Minute}[s.rng.IntN(5)]
		m.stepClock(step)
		s.steady = time.Now()
		return fmt.Sprint("the clock steps by ", step)
	case kind >= 10:
		s.copies = append(s.copies, m.snapshot())
		s.steady = time.Now()
		return "a snapshot"
	}
	return ""
}

func TestSchedules(t *testing.T) {
	for seed := *firstSeed; seed < *firstSeed+*schedules; seed++ {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			t.Parallel()
			var events []string
			faults := withFleet(t, func(f *fleet) {
				events = runSchedule(f, seed)
				if f.runs < 500 {
					t.Errorf("only %d calls ran", f.runs)
				}
			})
			if len(faults) > 0 {
				t.Errorf("%d faults, from:\n%s\nThe events:\n%s", len(faults), strings.Join(faults[:min(len(faults), 5)], "\n"), strings.Join(events, "\n"))
			}
		})
	}
}

func TestSchedulesNeedEachPartOfTheDefence(t *testing.T) {
	for name, remove := range map[string]func(*fleet){
		"noticing": func(f *fleet) {
			f.wrap = func(ctx context.Context) context.Context { return skip.With(ctx, skip.Probe|skip.Watch) }
		},
		"putting back": func(f *fleet) { f.options = []redisstore.Option{redisstore.WithPutBackMemory(0)} },
		"dating":       func(f *fleet) { f.undated = true },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			for seed := range uint64(20) {
				faults := withFleet(t, func(f *fleet) {
					remove(f)
					runSchedule(f, seed)
				})
				if strings.Contains(strings.Join(faults, ""), "ran twice") {
					return
				}
			}
			t.Error("no key ran twice")
		})
	}
}
