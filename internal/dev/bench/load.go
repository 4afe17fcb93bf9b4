package main

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strconv"
	"time"

	"golang.org/x/sync/errgroup"
	"google.golang.org/protobuf/proto"

	"github.com/idempotency/idempotency/internal/dev/testpb"
)

// load is a kind of traffic, from a real client to a real server.
type load struct {
	on      backend
	via     route
	callers int
	replay  bool // to a replica that has not seen the keys
	// These three default to gRPC, 100 bytes and 200 bytes.
	serve    transport
	request  *testpb.Request
	response *testpb.Response
	// steps is the number of effects that a first call has, if that is not one.
	steps int
	// verify, if not nil, checks the store after each round.
	verify func(*rig)
}

// transport starts a server for one side, and returns a client of it.
type transport func(r *rig, l load, s side) caller

// caller makes a call with a key, and checks the response.
type caller func(ctx context.Context, key string) error

func keyOf(n int64) string {
	var buf [40]byte
	return string(strconv.AppendInt(append(buf[:0], "5f0c2b1e-7a44-4d1b-9c3e-"...), 1e11+n, 10))
}

func (r *rig) newKey() string { return keyOf(r.keys.Add(1)) }

// result is one round of a load.
type result struct {
	latency []float64 // of each call, in microseconds
	elapsed time.Duration
}

func (r result) calls() float64 { return float64(len(r.latency)) }
func (r result) rate() float64  { return r.calls() / r.elapsed.Seconds() }

func micros(d time.Duration) float64 { return float64(d) / float64(time.Microsecond) }

// drive has each caller make call(who, i) for i from 0, until more says no. The
// time includes the saves that go on after the last call.
func (r *rig) drive(callers int, more func(i int, elapsed time.Duration) bool, call func(ctx context.Context, who, i int) error) result {
	var group errgroup.Group
	latency, start := make([][]float64, callers), time.Now()
	for who := range callers {
		group.Go(func() error {
			// Like a real call's, the context can be cancelled.
			ctx, cancel := context.WithCancel(background)
			defer cancel()
			for i, last := 0, time.Since(start); more(i, last); i++ {
				if err := call(ctx, who, i); err != nil {
					return err
				}
				now := time.Since(start)
				latency[who], last = append(latency[who], micros(now-last)), now
			}
			return nil
		})
	}
	check(group.Wait())
	r.settle()
	return result{elapsed: time.Since(start), latency: slices.Concat(latency...)}
}

func times(n int) func(int, time.Duration) bool {
	return func(i int, _ time.Duration) bool { return i < n }
}

func during(span time.Duration) func(int, time.Duration) bool {
	return func(i int, elapsed time.Duration) bool { return i == 0 || elapsed < span }
}

// trial is one side of a load, warmed up.
type trial struct {
	*rig
	load load
	call func(ctx context.Context, who, i int) error
}

// prepare starts a side's server, and calls it for half a span.
func (r *rig) prepare(l load, s side, span time.Duration) trial {
	if l.serve == nil {
		l.serve = overGRPC
	}
	l.request, l.response = cmp.Or(l.request, usualRequest), cmp.Or(l.response, usualResponse)
	first, firstKey := l.serve(r, l, s), r.keys.Load()+1
	t := trial{r, l, func(ctx context.Context, _, _ int) error { return first(ctx, r.newKey()) }}
	made := len(r.drive(l.callers, during(span/2), t.call).latency)
	if l.replay {
		// Callers share no key, so that no call rides on another.
		second, each := l.serve(r, l, s), made/l.callers
		t.call = func(ctx context.Context, who, i int) error {
			return second(ctx, keyOf(firstKey+int64(who*each+i%each)))
		}
		t.run(during(span / 4))
	}
	return t
}

// checked fails unless each first call of the round had its effects once, and each
// replay had none. So a side cannot be fast by being wrong.
func (t trial) checked(round func() result) result {
	before := t.effects.Load()
	res := round()
	want := len(res.latency) * cmp.Or(t.load.steps, 1)
	if t.load.replay {
		want = 0
	}
	expect("effects", int(t.effects.Load()-before), want)
	if t.load.verify != nil {
		t.load.verify(t.rig)
	}
	return res
}

func expect(what string, got, want int) {
	if got != want {
		check(fmt.Errorf("there were %d %s, not %d", got, what, want))
	}
}

func (t trial) run(more func(int, time.Duration) bool) result {
	return t.checked(func() result { return t.drive(t.load.callers, more, t.call) })
}

// lone makes n calls, each after the saves of the one before, so that no two share a write.
func (t trial) lone(n int) (all result) {
	for range n {
		res := t.run(times(1))
		all = result{append(all.latency, res.latency...), all.elapsed + res.elapsed}
	}
	return all
}

func calling(n int) string {
	if n == 1 {
		return "1 caller"
	}
	return fmt.Sprint(n, " callers")
}

// rates prints a load's rate for each number of callers.
func (b *bench) rates(name string, l load, callers ...int) {
	for _, l.callers = range callers {
		if rate := (row{name + ", " + calling(l.callers), "calls/s"}); b.wanted(rate) {
			b.rate(rate, l)
		}
	}
}

// rate sets both sides up once, on one store, and has them take turns.
func (b *bench) rate(rate row, l load) {
	span := b.span * time.Duration(1+l.steps/10) // A call of many steps needs a longer round.
	r, trials := b.rig(l.on, l.via), map[side]trial{}
	defer r.close()
	b.turns(1, []side{library, baseline}, func(s side) { trials[s] = r.prepare(l, s, span) })
	b.compare(b.rounds, []row{rate}, func(s side) []float64 {
		if proto.Size(l.response) >= 64<<10 && !l.replay {
			r.deleteRecords() // They would fill gigabytes.
		}
		return []float64{trials[s].run(during(span)).rate()}
	})
}

func (l load) replayed() load {
	l.replay = true
	return l
}
