package scenario_test

import (
	"bytes"
	"crypto/rand"
	"fmt"
	"os"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/dev/rig"
)

func TestBreakageIsKeptForRetriesAndOperators(t *testing.T) {
	broke := rig.DetailedStatus(codes.Unavailable).Err()
	for name, opts := range map[string]rig.Options{"in the clear": nil, "encrypted": rig.Encrypted} {
		rig.SimulateCase(t, name, func(t *testing.T, r *rig.Service) {
			a, b := r.Pair(opts...)
			a.Begin("k").FinishWith(rig.WithMetadata(broke)).WantUnknownWith(broke)
			b.Charge("k").WantUnknownWith(broke)
			rig.WantEqual(t, "the message is readable", bytes.Contains(r.Record("k").Data, []byte("declined")), opts == nil)

			e := b.Inspect("k", idempotency.StateUnknown)
			rig.WantEqual(t, "the operator sees", proto.Equal(e.Status.Proto(), status.Convert(broke).Proto()), true)
			rig.WantEqual(t, "the host", e.Host, rig.Must(os.Hostname()))
			b.WantSettle(e, rig.FoundRun(1), nil)
			a.Charge("k").WantReplay(1)
			r.WantRuns(1)
		})
	}
	rig.SimulateCase(t, "unless it cannot be read or is huge", func(_ *testing.T, r *rig.Service) {
		r.Replica(rig.Encrypted...).Begin("k").Finish(broke)
		r.Replica().Charge("k").WantRefusal(idempotency.ReasonOutcomeUnknown)
		huge := status.Error(codes.Internal, string(randomText(60<<10)))
		r.Replica().Begin("j").Finish(huge).WantUnknownWith(huge)
		r.Replica().Charge("j").WantRefusal(idempotency.ReasonOutcomeUnknown)
		r.WantRuns(2)
	})
}

func randomText(n int) (text []byte) {
	for len(text) < n {
		text = append(text, rand.Text()...)
	}
	return text
}

func TestUnknownKeySaysWhyAndWhetherItNeedsAnOperator(t *testing.T) {
	for cause, leave := range map[idempotency.Cause]func(*rig.Replica){
		idempotency.CauseCrash: func(p *rig.Replica) { p.Crash("k") },
		idempotency.CauseError: func(p *rig.Replica) { p.Begin("k").Finish(rig.ErrStoreCut) },
		idempotency.CauseDoubt: func(p *rig.Replica) { p.Begin("k").Finish(rig.ErrInDoubt) },
		idempotency.CausePanic: func(p *rig.Replica) { p.Begin("k").FinishWith(panicking) },
		idempotency.CauseCancelled: func(p *rig.Replica) {
			call := p.Service.Hold(func() rig.Result { return p.ChargeWithin(time.Second, "k") })
			<-call.Ctx.Done()
			call.Finish(rig.ErrDeclined)
			synctest.Wait()
		},
	} {
		for needs, policy := range map[bool]idempotency.Option{true: idempotency.WithDefaults(), false: idempotency.WithRerun()} {
			rig.SimulateCase(t, fmt.Sprint(cause, " ", needs), func(t *testing.T, r *rig.Service) {
				r.Before = append(r.Before, recoverAsInternal)
				a, b := r.Replica(policy), r.Replica()
				leave(a)
				rig.WantEqual(t, "the cause", b.Inspect("k", idempotency.StateUnknown).Cause, cause)
				if cause != idempotency.CauseCrash {
					e := a.WantDecisions(idempotency.LeftUnknown)[0]
					rig.WantEqual(t, "the owner's event", []any{e.Cause, e.NeedsOperator}, []any{cause, needs})
				}
				b.Charge("k")
				e := b.WantDecisions(idempotency.Refused)[0]
				rig.WantEqual(t, "the retry's event", []any{e.Cause, e.NeedsOperator}, []any{cause, true})
			})
		}
	}
}
