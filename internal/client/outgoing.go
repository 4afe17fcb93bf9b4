package client

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"time"

	"github.com/google/uuid"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/idempotency/idempotency/internal/engine"
	"github.com/idempotency/idempotency/internal/fingerprint"
	"github.com/idempotency/idempotency/internal/policy"
	"github.com/idempotency/idempotency/internal/wire"
)

// outgoing is a call on its way down a client's chain.
type outgoing struct {
	ctx            context.Context
	target, method string
	req            any
	opts           []grpc.CallOption
	chosen         *chosen     // nil if the method is off
	returned       func(error) // may be nil
}

func newOutgoing(ctx context.Context, method string, req any, cc *grpc.ClientConn, opts []grpc.CallOption) outgoing {
	out := outgoing{ctx: ctx, method: method, req: req, opts: opts}
	if cc != nil {
		out.target = cc.Target()
	} else {
		out.target, _ = ctx.Value(targetKey{}).(string)
	}
	return out
}

// keep goes on with the choice of an earlier interceptor of this package.
func (out *outgoing) keep(k chosen) {
	if k.key == "" {
		return
	}
	// An interceptor in between may have changed or dropped the key.
	md, _ := metadata.FromOutgoingContext(out.ctx)
	if sent := md[k.header]; len(sent) > 0 && sent[len(sent)-1] != k.key {
		k.key = sent[len(sent)-1]
		k.clock = clockOf(k.key)
	}
	out.carry(&k, md)
}

// generate gives k a key of the library's. md is a copy of the call's metadata.
func (out *outgoing) generate(k *chosen, p *policy.Policy, md metadata.MD) error {
	if wire.IsRetry(md) {
		return misuse("this interceptor is inside a retry interceptor, so each attempt would get a new key; " +
			"put it before the retry interceptor in the chain, or use ContextWithKey. The first attempt may have taken effect")
	}
	delete(md, wire.AgeHeader) // it is another key's
	derived, err := out.derive(k, p, md)
	if !derived && err == nil {
		k.key, k.clock = datedKey(uuid.New(), time.Now()), new(clock)
	}
	return err
}

// derive gives k the key of a call that a guarded handler makes, and reports
// false if ctx is not such a handler's. md is the call's metadata.
func (out *outgoing) derive(k *chosen, p *policy.Policy, md metadata.MD) (bool, error) {
	attempt := engine.AttemptFrom(out.ctx)
	if attempt == nil {
		return false, nil
	}
	call := engine.Outgoing{Method: out.method, Metadata: hashMetadata(md, out.credentials())}
	if m, ok := policy.AsMessage(out.req); ok {
		if sum, err := fingerprint.Of(m, p.Ignore); err == nil {
			call.Request = hash(append(sum.Sorted[:], out.target...))
		}
	}
	ticket, err := attempt.Ticket(out.ctx, call)
	switch {
	case errors.Is(err, engine.ErrNotSure):
		return false, status.Errorf(codes.FailedPrecondition,
			"idempotency: %s was not called: %v; make the call inside a Step, or give it a key with DeriveKey", out.method, err)
	case errors.Is(err, engine.ErrStopped):
		return false, fmt.Errorf("idempotency: %s was not called: %w", out.method, err)
	case err != nil:
		return false, wire.Status(engine.StoreUnavailable, out.method+" was not called").Err()
	case ticket == nil:
		return false, nil
	}

	k.key, k.clock = datedKey(ticket.Seed, ticket.FirstSent), new(clock)
	if ticket.Again {
		k.clock.first = ticket.FirstSent
	}
	var trailer metadata.MD
	out.opts = append(slices.Clip(out.opts), grpc.Trailer(&trailer))
	out.returned = func(err error) {
		doubt := doubtOf(err)
		attempt.Returned(ticket, err == nil || wire.IsFinal(trailer, err) && doubt != engine.Declared, doubt)
	}
	return true, nil
}

// doubtOf says what a call's error leaves unsure.
func doubtOf(err error) engine.Doubt {
	switch st := status.Convert(err); {
	case wire.ReasonOf(st).Doubtful():
		return engine.Declared
	case wire.Breakage.Has(st.Code()):
		return engine.Unanswered
	default:
		return engine.NoDoubt
	}
}

// hashMetadata knows credentials by their address, if they have one.
func hashMetadata(md metadata.MD, own credentials.PerRPCCredentials) [16]byte {
	format := "%q %#v" // a map is printed in order of name
	if reflect.ValueOf(own).Kind() == reflect.Pointer {
		format = "%q %p"
	}
	return hash(fmt.Appendf(nil, format, map[string][]string(md), own))
}

// credentials returns the caller's own per-call credentials, or nil.
func (out *outgoing) credentials() (own credentials.PerRPCCredentials) {
	for _, opt := range out.opts {
		if given, ok := opt.(grpc.PerRPCCredsCallOption); ok {
			own = given.Creds
		}
	}
	if earlier, ok := own.(*chosen); ok {
		return earlier.credentials
	}
	return own
}

func hash(b []byte) [16]byte {
	sum := sha256.Sum256(b)
	return [16]byte(sum[:16])
}

// carry puts k on the call. md is a copy of its metadata, or nil.
func (out *outgoing) carry(k *chosen, md metadata.MD) {
	k.credentials = out.credentials()
	out.ctx, out.chosen = context.WithValue(withMetadata(out.ctx, md, k.header, k.key, k.clock), chosenKey{}, k), k
	out.opts = append(slices.Clip(out.opts), grpc.PerRPCCredentials(k))
}

// end returns the call's error, with its key.
func (out *outgoing) end(err error) error {
	if out.returned != nil {
		out.returned(err)
	}
	// An error that comes straight from a later interceptor has the key that was sent.
	if _, keyed := err.(KeyedError); keyed || err == nil || out.chosen == nil { //nolint:errorlint // Deeper ones are other calls'.
		return err
	}
	return KeyedError{wire.Wrapped{Err: err}, out.chosen.key}
}

// chosen is a call's key, as later interceptors of this package find it in the
// context.
//
// It is also the call's per-call credentials. Those are the one thing that gRPC reads after
// the last interceptor, and again for each of its built-in retries. So the key
// survives an interceptor that replaces the metadata, and its age is always fresh.
type chosen struct {
	method, header, key string
	clock               *clock
	credentials         credentials.PerRPCCredentials // the caller's own, or nil
	observed            bool                          // the client's policy says that the method is not guarded yet
}

func (k *chosen) RequireTransportSecurity() bool {
	return k.credentials != nil && k.credentials.RequireTransportSecurity()
}

func (k *chosen) GetRequestMetadata(ctx context.Context, uri ...string) (md map[string]string, err error) {
	if k.credentials != nil {
		md, err = k.credentials.GetRequestMetadata(ctx, uri...)
		if err != nil {
			return nil, err
		}
	}
	add := func(name, value string) {
		more := map[string]string{name: value}
		maps.Copy(more, md)
		md = more
	}
	sent := metadata.ValueFromOutgoingContext(ctx, k.header)
	if info, _ := credentials.RequestInfoFromContext(ctx); info.Method != k.method || len(sent) > 0 && !slices.Contains(sent, k.key) {
		return md, nil
	}
	if len(sent) == 0 {
		add(k.header, k.key)
	}
	if age := k.clock.age(); age != "" {
		add(wire.AgeHeader, age)
	}
	k.clock.sent(time.Now())
	return md, nil
}
