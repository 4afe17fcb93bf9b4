package idempotency

import (
	"context"
	"errors"
	"fmt"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/idempotency/idempotency/internal/fingerprint"
)

// rejection is why a call never reached the store.
type rejection struct {
	refusal *refusal // has no reason unless the key is at fault
	cause   error    // for the server's eyes
}

func (r *rejection) Error() string { return r.refusal.status.Message() }

func rejectWith(code codes.Code, message string, cause error) error {
	return &rejection{&refusal{status: status.New(code, "idempotency: "+message)}, cause}
}

// rejectFor sends a user function's error only if it was made for the caller.
func rejectFor(err error, code codes.Code, message string) error {
	if st, ok := status.FromError(err); ok && st.Code() != codes.OK {
		return &rejection{refusal: &refusal{status: withoutRefusal(st)}}
	}
	return rejectWith(code, message, err)
}

func (c *call) reject(err error) (any, error) {
	r := &rejection{refusal: keyInvalid(err)}
	errors.As(err, &r)
	return c.refuse(r.refusal, r.cause)
}

// keyOf returns "" for a call that may go to the handler without a key.
func (g *Guard) keyOf(ctx context.Context, p *policy, req any) (string, error) {
	if p.err != nil {
		return "", rejectWith(codes.Internal, "bad policy for "+p.err.Error(), p.err)
	}
	if p.keyFunc != nil {
		key, err := p.keyFunc.call(ctx, req)
		switch {
		case err != nil:
			return "", rejectFor(err, codes.InvalidArgument, "no key could be made from this request")
		case len(key) > maxTextLen:
			return "", &rejection{refusal: newRefusal(ReasonKeyInvalid, codes.InvalidArgument, noRetryTrailer,
				"the key made from this request is over 16 KiB; shorten the fields that it is made from")}
		case key != "":
			return key, nil
		}
	}
	values := g.sentKeys(ctx)
	if field := p.keyInField(req); field != "" {
		values = append(values, field)
	}
	key, err := parseKeys(values)
	if key == "" && err == nil && p.required {
		return "", &rejection{refusal: keyRequired(g.keyHeader)}
	}
	return key, err
}

func (p *policy) keyInField(req any) string {
	if p.keyField == 0 {
		return ""
	}
	m, ok := asMessage(req)
	if !ok {
		return ""
	}
	msg := m.ProtoReflect()
	if fd := msg.Descriptor().Fields().ByNumber(p.keyField); fd != nil && msg.Has(fd) {
		return msg.Get(fd).String()
	}
	return ""
}

// identify works out the call's scope, record ID and fingerprint.
func (c *call) identify() error {
	scope, err := c.g.scope(c.ctx)
	if err == nil && (scope == "" || len(scope) > maxTextLen) {
		err = fmt.Errorf("the scope has %d bytes, and must have 1 to %d", len(scope), maxTextLen)
	}
	if err != nil {
		return rejectFor(err, codes.Unauthenticated, "the caller could not be identified, so its key cannot be used")
	}
	c.scope, c.id = scope, identify(scope, c.info.FullMethod, c.key)

	m, ok := asMessage(c.req)
	if !ok {
		err := fmt.Errorf("the request is a %T", c.req)
		return rejectWith(codes.Internal, "only methods with protobuf messages can be guarded", err)
	}
	if c.policy.noFingerprint {
		return nil
	}
	if c.sum, err = fingerprint.Of(m, c.policy.ignore); err != nil {
		return rejectWith(codes.InvalidArgument, "the request cannot be fingerprinted: "+err.Error(), nil)
	}
	return nil
}
