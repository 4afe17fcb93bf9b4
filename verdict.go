package idempotency

import (
	"context"
	"errors"
	"fmt"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/idempotency/idempotency/store"
)

// Verdict is what a reconciler or an operator has found out about a call whose
// outcome was unknown. The zero Verdict means "cannot tell".
type Verdict struct {
	nothingHappened bool
	response        proto.Message
	status          *status.Status
	err             error  // the verdict is malformed
	record          []byte // the answer, encoded for one key
}

// Succeeded is the verdict that the call took effect, and resp is its answer.
func Succeeded(resp proto.Message) Verdict {
	if resp == nil || !resp.ProtoReflect().IsValid() {
		return Verdict{err: errors.New("the response given to Succeeded is nil")}
	}
	return Verdict{response: resp}
}

// Failed is the verdict that the call failed for good, and st is its answer.
func Failed(st *status.Status) Verdict {
	if st.Code() == codes.OK {
		return Verdict{err: errors.New("the status given to Failed is OK")}
	}
	return Verdict{status: withoutRefusal(st)}
}

// NothingHappened is the verdict that the call had no effect and may run again.
// It counts only if the owner had been silent for two leases when the key was
// looked at, since until then the effect may still be on its way.
func NothingHappened() Verdict { return Verdict{nothingHappened: true} }

func (v Verdict) cannotTell() bool {
	return !v.nothingHappened && v.response == nil && v.status == nil
}

// encodeVerdict fills in v's record, if v is an answer to holder's call.
func (g *Guard) encodeVerdict(v Verdict, p *policy, id store.ID, holder claimInfo) (Verdict, error) {
	if v.response == nil && v.status == nil {
		return v, v.err
	}
	a := answer{sum: holder.sum, status: v.status.Proto()}
	if v.response != nil {
		a.response, a.typeName = v.response, p.storedName(v.response)
		if p.output != nil && a.typeName != "" {
			return v, fmt.Errorf("%s returns a %s, not a %s", holder.method, p.output.FullName(), a.typeName)
		}
	}
	var err error
	v.record, err = encodeAnswer(g.keys, id, &a, p.maxAnswer)
	return v, err
}

// reconcile asks the method's reconciler about holder's attempt. It writes nothing.
func (c *call) reconcile(holder claimInfo) (Verdict, error) {
	c.endWait()
	c.g.flights.markRunning(&c.flight)
	ex := &execution{call: c, attempt: holder.attempt, started: holder.started}
	ctx, cancel := context.WithCancel(c.ctx)
	defer cancel()
	ex.attach(ctx)
	returned := false
	defer func() {
		if !returned { // a panic or a Goexit, which goes on its way
			c.report(Event{Decision: Refused, Final: true, Code: codes.Unknown, Why: "the reconciler panicked"})
		}
	}()
	v, err := c.policy.reconcile.call(ex, c.req)
	returned = true
	if err != nil {
		return v, fmt.Errorf("the reconciler failed: %w", err)
	}
	return c.g.encodeVerdict(v, c.policy, c.id, holder)
}

// adopt saves a reconciler's answer in place of the claim that it looked at,
// and returns the record that is there afterwards.
func (c *call) adopt(inspected store.Record, v Verdict) (store.Record, error) {
	next := store.Record{State: store.Done, TTL: c.policy.ttl, Data: v.record}
	rec, err := c.g.put(c.storeContext(), c.id, inspected.Version, next)
	if err == nil && rec.Is(next) {
		c.report(Event{Decision: Settled, Code: v.status.Code(), Why: "the reconciler found the answer", Size: len(v.record)})
	}
	return rec, err
}
