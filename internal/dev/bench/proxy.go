package main

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"math"
	"os"
	"os/exec"
	"strings"
	"time"

	"github.com/idempotency/idempotency/internal/dev/servers"
)

// proxyTarget is the environment variable that makes this program a proxy to its value.
const proxyTarget = "IDEMPOTENCY_BENCH_PROXY"

// proxyIfAsked does not return in a process that startProxy has started.
func proxyIfAsked() {
	if target := os.Getenv(proxyTarget); target != "" {
		proxy := must(servers.StartProxy(target))
		proxy.DelayReplies(time.Millisecond)
		fmt.Println(proxy.Addr)
		_, _ = io.Copy(io.Discard, os.Stdin) // ends with the parent
		os.Exit(0)
	}
}

// startProxy puts target 1 ms away. The proxy is a process of its own, so
// that it is not in this one's scheduler, CPU time or profile.
func (r *rig) startProxy(target string) (addr string, pid int) {
	cmd := exec.Command(must(os.Executable()))
	cmd.Env, cmd.Stderr = append(os.Environ(), proxyTarget+"="+target, "GOMAXPROCS=1"), os.Stderr
	must(cmd.StdinPipe())
	out := bufio.NewReader(must(cmd.StdoutPipe()))
	process := must(servers.Spawn(cmd))
	r.add(process.Kill)
	return strings.TrimSpace(must(out.ReadString('\n'))), process.Pid()
}

// distant is the route to a store that is 1 ms away.
func distant(r *rig, target string) string {
	addr, _ := r.startProxy(target)
	return addr
}

// counted is a route on which r.proxy counts the round trips.
func counted(r *rig, target string) string {
	r.proxy = must(servers.StartProxy(target))
	r.add(r.proxy.Close)
	return r.proxy.Addr
}

// proxyCheck has PING with no proxy as its baseline, and PING 1 ms away in the library's column.
func (b *bench) proxyCheck() {
	for _, n := range []int{1, poolSize} {
		name := "PING direct and 1 ms away, " + calling(n)
		b.compare(b.rounds, []row{{name + ", median", "µs"}, {name + ", p99", "µs"}, {name + ", the proxy's CPU", "µs"}}, func(s side) []float64 {
			r, pids := b.rig(onRedis, nil), []int{}
			defer r.close()
			if s == library {
				addr, pid := r.startProxy(b.redis.Addr)
				r.redisAddrs, pids = []string{addr}, []int{pid}
			}
			rdb := r.client()
			ping := func(ctx context.Context, _, _ int) error { return rdb.Ping(ctx).Err() }
			r.drive(n, during(b.span/10), ping)
			before := cpuOf(pids)
			res := r.drive(n, during(b.span), ping)
			return []float64{quantile(res.latency, 0.5), quantile(res.latency, 0.99), cpuOf(pids).since(before) / res.calls()}
		})
	}
}

// tripsWaited prints how many round trips a lone call waits for. It puts the store so far
// away that the call's own work is lost beside the delay.
func (b *bench) tripsWaited(name string, l load) {
	const delay = 25 * time.Millisecond
	l.via, l.callers = counted, 1
	b.count(row{name + ", round trips waited for", "trips"}, func(s side) float64 {
		r := b.rig(l.on, l.via)
		defer r.close()
		t := r.prepare(l, s, b.span)
		r.proxy.DelayReplies(delay)
		return math.Floor(quantile(t.lone(4).latency, 0) / float64(delay.Microseconds()))
	})
}

// writes prints what a lone call costs the store: round trips, and on PostgreSQL commits too.
// What an idle server sends in the same time is taken off.
func (b *bench) writes(name string, l load) {
	const calls = 50
	rows := []row{{name + ", round trips", "trips"}}
	if l.on == onPostgres {
		rows = append(rows, row{name + ", commits", "commits"})
	}
	l.via, l.callers = counted, 1
	b.compare(1, rows, func(s side) []float64 {
		r := b.rig(l.on, l.via)
		defer r.close()
		t := r.prepare(l, s, b.span)
		read := func() []int {
			if l.on != onPostgres {
				return []int{r.proxy.Writes()}
			}
			// Each transaction that writes takes one id, and this query takes none.
			return []int{r.proxy.Writes(), r.number("SELECT pg_snapshot_xmax(pg_current_snapshot())::text::bigint")}
		}
		start := read()
		elapsed := t.lone(calls).elapsed
		busy := read()
		time.Sleep(elapsed)
		var figures []float64
		for i, idle := range read() {
			figures = append(figures, float64(busy[i]-start[i]-(idle-busy[i]))/calls)
		}
		return figures
	})
}
