package main

import (
	"context"
	"errors"
	"math/rand/v2"
	"slices"
	"sync"
	"syscall"
	"time"

	"google.golang.org/grpc/metadata"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/dev/testpb"
	"github.com/idempotency/idempotency/internal/wait"
)

// firstOrder keeps the IDs of abandoned orders apart from those of operations.
const firstOrder = 1 << 28

// orders is the abandoned orders that a round has sent.
type orders struct {
	mu   sync.Mutex
	list []order
}

// add gives o its ID.
func (l *orders) add(o order) order {
	l.mu.Lock()
	defer l.mu.Unlock()
	o.id = opOf(firstOrder+int64(len(l.list)), 0)
	l.list = append(l.list, o)
	return o
}

func (l *orders) all() []order {
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.Clone(l.list)
}

// hasOrders is false under the flaws of other checks, which could make the run wait for orders in vain.
func (r *round) hasOrders() bool { return r.broken == "" || r.broken == breakIgnoredUndo }

// abandonOrders sends orders at a steady rate until ctx ends.
func (r *round) abandonOrders(ctx context.Context) {
	var calls sync.WaitGroup
	defer calls.Wait()
	rng := rand.New(rand.NewPCG(r.seed, firstOrder))
	for r.hasOrders() && wait.Sleep(ctx, lease/10) == nil {
		if r.lull.Load() {
			continue
		}
		o := r.orders.add(order{kind: orderKind(rng.IntN(int(orderKinds)))})
		server, timeout := rng.IntN(fleetSize), between(rng, leaveAfter, lease)
		calls.Go(func() { r.abandon(ctx, o, server, timeout) })
	}
}

// abandon makes an order's only call.
func (r *round) abandon(ctx context.Context, o order, server int, timeout time.Duration) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	ctx = metadata.AppendToOutgoingContext(ctx, idempotency.KeyHeader, o.key(), callerHeader, o.id.caller(), scriptHeader, "0")
	_ = r.clients.conns[server].Invoke(ctx, string(byResume), o.request(), &testpb.Response{}) // Its client has gone.
}

// ordersToPark has an order for either side of each effect, and one that then needs an operator.
var ordersToPark = func() (all []order) {
	for _, m := range []moment{beforeEffect, afterEffect} {
		for _, e := range []orderEffect{reserve, charge, ship} {
			all = append(all, order{kind: shippable, parks: orderPoint{e, m}})
		}
		all = append(all, order{kind: soldOutAtFirst, parks: orderPoint{refund, m}}, order{kind: unshippable, parks: orderPoint{release, m}})
	}
	return append(all, order{kind: unshippableByHand, parks: orderPoint{charge, afterEffect}})
}()

func (r *round) orderFaults() []fault {
	if !r.hasOrders() {
		return nil
	}
	return []fault{{rowKilledResuming, r.killWhileResuming}}
}

// killWhileResuming kills the servers that have a resumed run parked at each point.
func (r *round) killWhileResuming(ctx context.Context, rng *rand.Rand) error {
	sent, hosts, err := r.parkOrders(ctx, fork(rng))
	for _, s := range r.fleet.slots {
		if err == nil && hosts[s.id] {
			err = r.fleet.replace(ctx, syscall.SIGKILL, s)
		}
	}
	for _, o := range sent {
		err = errors.Join(err, r.bank.ledger.append(entry{Op: o.id, Kind: dismissed}))
	}
	return err
}

// parkOrders returns once an order is at every point. Other faults may keep one from getting
// there, so it sends another from time to time.
func (r *round) parkOrders(ctx context.Context, rng *rand.Rand) (sent []order, hosts map[processID]bool, _ error) {
	r.lull.Store(true)
	defer r.lull.Store(false)
	hosts = map[processID]bool{}
	for missing, polls := slices.Clone(ordersToPark), 0; len(missing) > 0; polls++ {
		if polls%50 == 0 {
			var calls sync.WaitGroup
			for _, o := range missing {
				o, server := r.orders.add(o), rng.IntN(fleetSize)
				sent = append(sent, o)
				calls.Go(func() { r.abandon(ctx, o, server, lease) })
			}
			calls.Wait()
		}
		if err := wait.Sleep(ctx, lease/10); err != nil {
			return sent, nil, err
		}
		for _, o := range sent {
			h, err := r.bank.ledger.history(o.id)
			if err != nil {
				return sent, nil, err
			}
			if i := slices.IndexFunc(h, func(e entry) bool { return e.Kind == parked }); i >= 0 {
				hosts[h[i].Call.Process] = true
				missing = slices.DeleteFunc(missing, func(m order) bool { return m.kind == o.kind && m.parks == o.parks })
			}
		}
	}
	return sent, hosts, nil
}
