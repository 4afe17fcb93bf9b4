package core

import (
	"cmp"
	"context"
	"crypto/tls"
	"fmt"
	"strings"
	"time"

	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/peer"

	"google.golang.org/grpc/codes"

	"github.com/idempotency/idempotency/internal/engine"
	"github.com/idempotency/idempotency/internal/wire"
)

// keyOf returns "" for a call that may go to the handler without a key.
func (g *Guard) keyOf(ctx context.Context, in Call, h wire.Headers) (string, *refusal) {
	p := in.Policy
	if p.Err != nil {
		return "", failure(codes.Internal, "bad policy for "+p.Err.Error(), p.Err)
	}
	values, splitErr := wire.SplitKeys(g.SentKeys(h))
	if p.KeyFunc != nil || p.KeyField != 0 {
		var made string
		var keyErr error
		err := in.Transport.Request(ctx, func(ctx context.Context, req any) {
			if p.KeyFunc != nil {
				made, keyErr = p.KeyFunc.Call(ctx, req)
			} else if field := p.KeyInField(req); field != "" {
				values = append(values, field)
			}
		})
		if err := cmp.Or(err, keyErr); err != nil {
			return "", failureOf(err, codes.InvalidArgument, "no key could be made from this request")
		}
		if bad := checkMadeKey(made); bad != nil {
			return "", bad
		}
		if made != "" {
			return made, nil
		}
	}
	switch key, err := wire.ParseKeys(values); {
	case splitErr != nil:
		return "", unusableKey(splitErr.Error())
	case err != nil:
		return "", badKey(engine.KeyInvalid, err.Error())
	case key == "" && p.Required:
		return "", badKey(engine.KeyRequired, "this method needs a key in "+g.KeyHeader)
	default:
		return key, nil
	}
}

// maxTextLen bounds a scope, and a key that the server's own code makes. Both are kept
// in the claim.
const maxTextLen = 16 << 10

func isUsableText(text string) bool { return text != "" && len(text) <= maxTextLen }

// checkMadeKey checks a key that the server's own code has made from a request.
func checkMadeKey(key string) *refusal {
	switch {
	case strings.Contains(key, wire.EmptyPart):
		return unusableKey(wire.ErrEmptyPart.Error() + "; set the fields that the key is made from")
	case len(key) > maxTextLen:
		return unusableKey("the key made from this request is over 16 KiB; shorten the fields that it is made from")
	default:
		return nil
	}
}

// checkOperation checks the identity that a program has given to Do.
func checkOperation(scope, name, key string) *refusal {
	switch {
	case !isUsableText(scope) || !isUsableText(name):
		return failure(codes.Internal, "an Operation needs a Scope and a Name, each of 1 byte to 16 KiB", nil)
	case key == "":
		return badKey(engine.KeyRequired, "the Operation has no Key")
	default:
		return checkMadeKey(key)
	}
}

// transitAllowance is how much longer a retry may take to arrive than its first
// attempt did, which makes its age too small by as much.
const transitAllowance = 100 * time.Millisecond

// scopeOf says who is calling.
func (g *Guard) scopeOf(ctx context.Context, h wire.Headers) (string, *refusal) {
	scope, err := g.Scope(context.WithValue(ctx, headersKey{}, h))
	if err == nil && !isUsableText(scope) {
		err = fmt.Errorf("the scope has %d bytes, and must have 1 to %d", len(scope), maxTextLen)
	}
	if err != nil {
		return "", failureOf(err, codes.Unauthenticated, "the caller could not be identified, so its key cannot be used")
	}
	return scope, nil
}

// identify works out the call's scope, and when it was first sent.
func (c *call) identify(h wire.Headers) *refusal {
	scope, bad := c.guard.scopeOf(c.ctx, h)
	if bad != nil {
		return bad
	}
	c.Scope = scope

	age, given, err := h.Age()
	if err != nil {
		return unusableKey(err.Error())
	}
	c.First = given && age == 0
	if age > 0 {
		c.setAge(age)
	}
	return nil
}

func (c *call) setAge(age time.Duration) { c.FirstSent = c.Arrived.Add(-age).Add(-transitAllowance) }

type (
	headersKey struct{}
	tlsKey     struct{}
)

// Headers returns the headers of the call that a scope function is being asked about.
// For any other context, it returns the incoming gRPC metadata.
func Headers(ctx context.Context) wire.Headers {
	if h, ok := ctx.Value(headersKey{}).(wire.Headers); ok {
		return h
	}
	return wire.Metadata(ctx)
}

// WithTLS gives [TLS] the state of an HTTP connection, which may be nil.
func WithTLS(ctx context.Context, state *tls.ConnectionState) context.Context {
	if state == nil {
		return ctx
	}
	return context.WithValue(ctx, tlsKey{}, state)
}

// TLS returns the state of the connection that a call came by, or nil.
func TLS(ctx context.Context) *tls.ConnectionState {
	if state, ok := ctx.Value(tlsKey{}).(*tls.ConnectionState); ok {
		return state
	}
	if p, ok := peer.FromContext(ctx); ok {
		if info, ok := p.AuthInfo.(credentials.TLSInfo); ok {
			return &info.State
		}
	}
	return nil
}
