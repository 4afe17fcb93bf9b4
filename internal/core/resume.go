package core

import (
	"context"
	"errors"
	"fmt"

	"google.golang.org/grpc/codes"

	"github.com/idempotency/idempotency/internal/engine"
	"github.com/idempotency/idempotency/internal/policy"
	"github.com/idempotency/idempotency/internal/wait"
)

// maxKeptRequest bounds a stored request, which every renewal writes and every search reads.
const maxKeptRequest = 64 << 10

// keepRequest gives the engine the request of a call that servers may have to resume.
func (c *call) keepRequest(ctx context.Context) *refusal {
	if c.policy.Resume == nil {
		return nil
	}
	var encodeErr error
	err := c.transport.Request(ctx, func(ctx context.Context, req any) { c.Kept, encodeErr = c.policy.Resume.Call(ctx, req) })
	switch err := errors.Join(err, encodeErr); {
	case err != nil:
		return failure(codes.InvalidArgument, "the request cannot be stored, so the call did not run: "+err.Error(), nil)
	case len(c.Kept) > maxKeptRequest:
		return failure(codes.InvalidArgument, fmt.Sprintf("the request has %d bytes, and a method that is resumed takes at most %d", len(c.Kept), maxKeptRequest), nil)
	default:
		return nil
	}
}

// Resumer is the function that was given to WithResume.
type Resumer interface {
	// Transport returns the call for a request in its stored form.
	Transport(scope string, kept []byte) (Transport, error)
	// ResultType is as in [Call].
	ResultType() string
}

// Resumable returns what the engine needs to resume the calls of a method.
func (g *Guard) Resumable(p *policy.Policy, resumer Resumer) engine.Resumable {
	return engine.Resumable{Policy: &p.Policy, Resume: func(ctx context.Context, r *engine.Resumption) (bool, error) {
		transport, err := resumer.Transport(r.Scope, r.Kept)
		if err != nil {
			return false, err
		}
		c := g.newCall(ctx, Call{Policy: p, Transport: timeLimited{transport, p}, ResultType: resumer.ResultType()})
		c.Identity, c.resumed = r.Identity, true
		c.adoptSum(r.Sum)
		res := g.Engine.Resume(ctx, r, &c.Request)
		return res.Ending != engine.NotRun && c.reply(res).Final, nil
	}}
}

// limitResumed gives a resumed handler or undo a lease and a grace period, since it has no
// caller to give it a deadline.
func limitResumed(ctx context.Context, p *policy.Policy) (context.Context, context.CancelFunc) {
	return context.WithTimeout(ctx, p.Lease+p.Grace)
}

// timeLimited is the transport of a resumed run.
type timeLimited struct {
	Transport
	policy *policy.Policy
}

func (t timeLimited) Run(ctx context.Context) (Answer, error) {
	ctx, cancel := limitResumed(ctx, t.policy)
	defer cancel()
	answer, err := t.Transport.Run(ctx)
	if err != nil && wait.Err(ctx) != nil { // It may have been cut off halfway.
		err = OutcomeUnknown(err)
	}
	return answer, err
}
