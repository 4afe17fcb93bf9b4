package main

import (
	"context"
	"errors"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/idempotency/idempotency/internal/wait"
)

// strike kills or freezes a server while it has a call parked at every point,
// which a fault at a random time would hardly ever find.
type strike struct {
	round    *round
	rng      *rand.Rand
	server   int
	sent     map[int][]*operation // by point
	underWay []atomic.Int32       // calls that suffice, by point
	calls    sync.WaitGroup
}

const (
	verbKilled = "killed"
	verbPaused = "paused"
)

func (r *round) strikeFaults() []fault {
	inject := func(hit func(*strike, context.Context, *slot) error) func(context.Context, *rand.Rand) error {
		return func(ctx context.Context, rng *rand.Rand) error {
			// How much it draws depends on timing, which must not change the later faults.
			s := &strike{round: r, rng: fork(rng), server: rng.IntN(fleetSize), sent: map[int][]*operation{}}
			s.underWay = make([]atomic.Int32, len(points))
			defer s.calls.Wait()
			err := s.park(ctx)
			if err == nil {
				err = hit(s, ctx, r.fleet.slots[s.server])
			}
			return errors.Join(err, s.dismiss())
		}
	}
	return []fault{{rowKilledAtPoints, inject((*strike).kill)}, {rowPausedAtPoints, inject((*strike).pause)}}
}

func (s *strike) kill(ctx context.Context, at *slot) error {
	if err := s.round.fleet.replace(ctx, syscall.SIGKILL, at); err != nil {
		return err
	}
	return s.followUp(ctx, verbKilled)
}

func (s *strike) pause(ctx context.Context, at *slot) error {
	at.proc.Pause()
	defer at.proc.Resume()
	return s.followUp(ctx, verbPaused)
}

// park returns once a call is waiting at every point. Other faults may keep one
// from getting there, so it sends more, though only once the last have returned:
// spare calls that park in a transaction would use up the server's connections.
func (s *strike) park(ctx context.Context) error {
	// On a busy machine, the load would make nearly every step time out.
	s.round.lull.Store(true)
	defer s.round.lull.Store(false)
	for {
		ready := true
		for i, p := range points {
			idle := s.underWay[i].Load() == 0
			ops, err := s.caught(i)
			if err != nil {
				return err
			}
			if !s.round.reaches(p) || slices.ContainsFunc(ops, (*operation).suffices) {
				continue
			}
			for ready = false; idle; {
				idle = !s.send(ctx, i).suffices()
			}
		}
		if ready {
			return nil
		}
		if err := wait.Sleep(ctx, lease/10); err != nil {
			return err
		}
	}
}

func (s *strike) dismiss() (err error) {
	for _, ops := range s.sent {
		for _, op := range ops {
			err = errors.Join(err, s.round.bank.ledger.append(entry{Op: op.id, Kind: dismissed}))
		}
	}
	return err
}

// reaches reports whether the round's calls can come to p. Under the unsafe policy,
// a caller waits for its save.
func (r *round) reaches(p point) bool {
	return slices.Contains(r.kind.policies(), p.policy) && (p.moment != beforeSave || r.broken != breakUnsafePolicy)
}

// suffices makes sure that each point in a step is tried with a reconciler.
func (op *operation) suffices() bool { return op.policy != bySteps || !op.needsOperator() }

// send starts an operation whose first attempt parks at point i.
func (s *strike) send(ctx context.Context, i int) *operation {
	op := s.round.newOperation(points[i].policy)
	s.sent[i] = append(s.sent[i], op)
	e, key := &errand{op: op, rng: fork(s.rng), server: s.server, script: parksScript + uint64(i), timeout: lease}, op.key
	var awaited int32
	if op.suffices() {
		awaited = 1
	} else if len(s.sent[i]) > 1 {
		e.script = 0 // One such call at a point is enough.
	}
	s.underWay[i].Add(awaited)
	s.calls.Go(func() {
		defer s.underWay[i].Add(-awaited)
		_ = s.round.clients.call(ctx, e, key) // The operation notes any answer.
	})
	return op
}

// caught returns the operations that are at point i.
func (s *strike) caught(i int) (ops []*operation, _ error) {
	for _, op := range s.sent[i] {
		h, err := s.round.bank.ledger.history(op.id)
		if err != nil {
			return nil, err
		}
		if _, answered := op.progress(); h.isParked() && (answered || points[i].moment != beforeSave) {
			ops = append(ops, op)
		}
	}
	return ops, nil
}

// followUp counts the calls that the server was stopped in, and retries them for
// long enough that other servers take them over.
func (s *strike) followUp(ctx context.Context, verb string) error {
	retrying, stop := context.WithTimeout(ctx, 4*lease)
	defer stop()
	for i, p := range points {
		ops, err := s.caught(i)
		if err != nil {
			return err
		}
		s.round.counts.add(p.row(verb), len(ops))
		for _, op := range ops {
			key, _ := op.progress()
			e := &errand{op: op, rng: fork(s.rng), timeout: lease}
			s.calls.Go(func() {
				for !e.answered && wait.Sleep(retrying, lease/3) == nil {
					e.server = (s.server + 1) % fleetSize
					_ = s.round.clients.call(retrying, e, key)
				}
			})
		}
	}
	<-retrying.Done()
	return context.Cause(ctx)
}
