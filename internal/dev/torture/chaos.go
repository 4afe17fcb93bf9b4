package main

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/idempotency/idempotency/internal/wait"
)

// track is faults that come one after another. Those of different tracks overlap.
type track struct {
	faults []fault
	// rest is the mean time between two faults, in which calls get through.
	rest time.Duration
}

func (r *round) tracks() []track {
	b := &r.backend
	tracks := []track{{slices.Concat(serverFaults(&r.fleet), r.stallFaults(), r.strikeFaults(), r.orderFaults()), 2 * lease}, {wireFaults(b.proxies()), lease}}
	if b.redis != nil {
		tracks = append(tracks, track{redisFaults(b.redis, r.kind == onTiered), 2 * lease})
	}
	if b.postgres != nil {
		// Every connection has to be made again after these, which takes a while.
		tracks = append(tracks, track{postgresFaults(b.postgres, b.toPostgres), 6 * lease})
	}
	return tracks
}

// chaos injects faults until the round's time is up and each kind has come once.
func (r *round) chaos(ctx context.Context) error {
	end := time.Now().Add(r.duration)
	group, ctx := errgroup.WithContext(ctx)
	for i, t := range r.tracks() {
		// Operations take their streams from the other end of the range.
		rng := rand.New(rand.NewPCG(r.seed, ^uint64(i)))
		group.Go(func() error { return t.play(ctx, rng, end, &r.counts) })
	}
	return group.Wait()
}

// play deals the faults like cards, so that none comes twice before all have come.
func (t track) play(ctx context.Context, rng *rand.Rand, end time.Time, counts *counts) error {
	for dealt := false; ; dealt = true {
		for _, i := range rng.Perm(len(t.faults)) {
			rest := between(rng, t.rest/2, 3*t.rest/2)
			if left := time.Until(end); dealt && left < rest {
				return wait.Sleep(ctx, left)
			}
			if err := wait.Sleep(ctx, rest); err != nil {
				return err
			}
			f := t.faults[i]
			if err := f.inject(ctx, rng); err != nil {
				return fmt.Errorf("injecting %q: %w", f.row, err)
			}
			counts.add(f.row, 1)
		}
	}
}
