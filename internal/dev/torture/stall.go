package main

import (
	"context"
	"math/rand/v2"
	"time"

	"github.com/idempotency/idempotency/internal/wait"
)

// stallFaults stall what one server's handlers depend on, by giving every attempt
// that goes to it the same script.
func (r *round) stallFaults() []fault {
	return []fault{{rowStalled, r.overload}, {rowShutDownStalled, r.shutDownStalled}}
}

// overload lasts until the guard sheds load, unless other faults keep the calls away.
func (r *round) overload(ctx context.Context, rng *rand.Rand) error {
	forced := &r.clients.forced[rng.IntN(fleetSize)]
	forced.Store(stallsScript)
	defer forced.Store(0)
	before := r.counts.get(rowOverloaded)
	for end := time.Now().Add(4 * lease); r.counts.get(rowOverloaded) < before+lanes && time.Now().Before(end); {
		if err := wait.Sleep(ctx, lease/10); err != nil {
			return err
		}
	}
	return nil
}

// shutDownStalled shuts down a server whose handlers hang. If another fault keeps
// their endings from being saved, it tries a few times more.
func (r *round) shutDownStalled(ctx context.Context, rng *rand.Rand) error {
	i := rng.IntN(fleetSize)
	s, forced := r.fleet.slots[i], &r.clients.forced[i]
	for range 3 {
		forced.Store(hangsScript)
		err := wait.Sleep(ctx, lease/2)
		forced.Store(0)
		if err != nil {
			return err
		}
		stopped := s.id
		if err := r.fleet.replace(ctx, stopInTime, s); err != nil || r.fleet.fates[stopped] == closedCleanly {
			return err
		}
	}
	return nil
}
