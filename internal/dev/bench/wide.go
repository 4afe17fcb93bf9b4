package main

import (
	"fmt"
	"time"

	"github.com/idempotency/idempotency/internal/dev/testpb"
	"github.com/idempotency/idempotency/internal/fingerprint"
)

func (b *bench) stores() {
	usual := load{callers: usualCallers}
	b.rates("memstore", b.inMemory, usual)
	b.rates("Redis Cluster", b.onCluster, usual)
	b.rates("Redis Cluster, 1 calling", b.onCluster, load{callers: 1})
	for _, n := range []int{1, 8, 64, 1024} {
		b.rates(fmt.Sprintf("Redis 1 ms away, %d calling", n), b.onDistantRedis, load{callers: n})
	}
	b.rate("pgstore, replays", b.onPostgres, load{callers: usualCallers, replay: true})
	b.rates("pgstore, 8 calling", b.onPostgres, load{callers: 8})
	b.rates("pgstore, 1 calling", b.onPostgres, load{callers: 1})
	b.rates("tiered", b.onTiered, usual)
}

func (b *bench) callers() {
	for _, n := range []int{1, 2, 4, 8, 16, 256, 1024} {
		b.rates(fmt.Sprintf("%d calling", n), b.onRedis, load{callers: n})
	}
	b.rate("10,000 handlers of 100 ms at once", b.onRedis, load{callers: 10_000, work: 100 * time.Millisecond})
}

func (b *bench) sizes() {
	for _, size := range []struct {
		name           string
		bytes, callers int
	}{{"0 B", 0, 64}, {"2 KiB", 2 << 10, 64}, {"16 KiB", 16 << 10, 64}, {"256 KiB", 256 << 10, 8}, {"4 MiB", 4 << 20, 4}} {
		b.rates(size.name+" binary", b.onRedis, load{callers: size.callers, response: binaryResponse(size.bytes)})
		if size.bytes >= 16<<10 {
			b.rates(size.name+" text", b.onRedis, load{callers: size.callers, response: textResponse(size.bytes)})
		}
	}
}

func (b *bench) fingerprints() {
	for _, shape := range []struct {
		name    string
		request *testpb.Request
	}{
		{"Flat, 100 B", usualRequest},
		{"Flat, 4 MiB", flatRequest(4 << 20)},
		{"Nested, 10 items", nestedRequest(10)},
		{"Nested, 10,000 items", nestedRequest(10_000)},
		{"Map, 10 entries", mapRequest(10)},
		{"Map, 10,000 entries", mapRequest(10_000)},
		{"Any, 10 items", anyRequest(10)},
		{"Any, 10,000 items", anyRequest(10_000)},
	} {
		b.row(shape.name, "ns", func(s side) float64 {
			if s == baseline {
				return b.nanosPerCall(func() { must(hashRequest(shape.request)) })
			}
			return b.nanosPerCall(func() { must(fingerprint.Of(shape.request, nil)) })
		})
	}
}
