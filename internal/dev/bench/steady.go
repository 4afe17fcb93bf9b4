package main

import (
	"fmt"
	"os"
	"path/filepath"
	"syscall"
	"time"

	"github.com/jackc/pgx/v5"
	"golang.org/x/sync/errgroup"

	"github.com/idempotency/idempotency/internal/dev/servers"
)

// steady prints the wait that each side adds to an unguarded call, and its CPU, when calls come at a fixed rate.
func (b *bench) steady() {
	for _, on := range []backend{onRedis, onPostgres} {
		b.added(on, 200, 8*b.span)
		b.added(on, 2000, 4*b.span)
	}
}

// added takes its figures from the calls of all rounds together, so that there are enough for a
// 99th percentile. Each round has a rig for each side, so that only that side's timers use CPU.
func (b *bench) added(on backend, perSecond int, span time.Duration) {
	name := fmt.Sprintf("%s 1 ms away, %d calls a second, ", on, perSecond)
	rows := []row{
		{name + "added wait, median", "µs"}, {name + "added wait, p99", "µs"},
		{name + "CPU for a call in client and server", "µs"}, {name + "CPU for a call in the store", "µs"},
	}
	if !b.wanted(rows...) {
		return
	}
	var totals [3]struct {
		result
		ownCPU, storeCPU float64
	}
	b.turns(b.rounds, []side{library, baseline, unguarded}, func(s side) {
		r := b.rig(on, distant)
		defer r.close()
		t, total := r.prepare(load{callers: poolSize}, s, b.span/2), &totals[s]
		stored, own := b.storeCPU(r), ownCPU()
		res := t.checked(func() result { return t.paced(time.Second/time.Duration(perSecond), span) })
		total.ownCPU += ownCPU() - own
		total.storeCPU += b.storeCPU(r).since(stored)
		total.latency = append(total.latency, res.latency...)
	})
	figures := func(s side) []float64 {
		t := totals[s]
		added := func(q float64) float64 { return quantile(t.latency, q) - quantile(totals[unguarded].latency, q) }
		return []float64{added(0.5), added(0.99), t.ownCPU / t.calls(), t.storeCPU / t.calls()}
	}
	for i, row := range rows {
		b.print(row, figures(baseline)[i], figures(library)[i])
	}
}

// paced starts a call at each interval, whether or not the earlier ones have ended. A call's
// latency counts from when it was due, so a stall counts against every call that it holds up.
func (t trial) paced(interval, span time.Duration) result {
	sleeper := must(servers.NewSleeper())
	defer sleeper.Close()
	var group errgroup.Group
	latency, start := make([]float64, max(1, span/interval)), time.Now()
	for i := range latency {
		due := start.Add(time.Duration(i) * interval)
		sleeper.Until(due)
		group.Go(func() error {
			err := t.call(background, 0, i)
			latency[i] = micros(time.Since(due))
			return err
		})
	}
	check(group.Wait())
	t.settle()
	return result{latency, time.Since(start)}
}

// ownCPU is the microseconds that this process has used, as client and as server.
func ownCPU() float64 {
	var usage syscall.Rusage
	check(syscall.Getrusage(syscall.RUSAGE_SELF, &usage))
	return micros(time.Duration(usage.Utime.Nano() + usage.Stime.Nano()))
}

// cpuTimes is how long each thread of some processes has run. It is empty except on Linux.
type cpuTimes map[string]time.Duration

func cpuOf(pids []int) cpuTimes {
	used := cpuTimes{}
	for _, pid := range pids {
		for _, thread := range must(filepath.Glob(fmt.Sprintf("/proc/%d/task/*/schedstat", pid))) {
			var nanos int64
			stat, _ := os.ReadFile(thread) // empty if the thread has just ended
			if _, err := fmt.Sscan(string(stat), &nanos); err == nil {
				used[thread] = time.Duration(nanos)
			}
		}
	}
	return used
}

// since is in microseconds.
func (c cpuTimes) since(before cpuTimes) (sum float64) {
	if len(c) == 0 {
		return none
	}
	for thread, used := range c {
		sum += micros(used - before[thread])
	}
	return sum
}

func (w *world) storeCPU(r *rig) cpuTimes {
	if r.on == onRedis {
		return cpuOf([]int{w.redis.Pid()})
	}
	return cpuOf(must(pgx.CollectRows(must(r.admin.Query(background, "SELECT pid FROM pg_stat_activity")), pgx.RowTo[int])))
}
