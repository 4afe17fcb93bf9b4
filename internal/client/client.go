// Package client gives each outgoing call a key, and keeps it across retries.
package client

import (
	"context"
	"slices"
	"strconv"
	"strings"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/idempotency/idempotency/internal/engine"
	"github.com/idempotency/idempotency/internal/policy"
	"github.com/idempotency/idempotency/internal/wire"
)

type (
	ownKey    struct{}
	chosenKey struct{}
)

// Client chooses the keys of outgoing calls.
type Client struct {
	Policies  *policy.Set
	KeyHeader string
	// Err is a bad option, and HasOptions says that there are any.
	Err        error
	HasOptions bool
}

// Intercept is a [grpc.UnaryClientInterceptor] that gives the call its key.
func (c *Client) Intercept(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoker grpc.UnaryInvoker, opts ...grpc.CallOption) error {
	out := newOutgoing(ctx, method, req, cc, opts)
	if err := c.addKey(&out); err != nil {
		return err
	}
	return out.end(invoker(out.ctx, method, out.req, reply, cc, out.opts...))
}

// addKey gives out its key, unless its method is off.
func (c *Client) addKey(out *outgoing) error {
	earlier, _ := out.ctx.Value(chosenKey{}).(*chosen)
	if earlier != nil && earlier.method == out.method {
		if c.HasOptions {
			return misuse("a UnaryClientInterceptor with options must come before this package's other interceptors")
		}
		out.keep(*earlier)
		return nil
	}
	if c.Err != nil {
		return misuse("bad client option: %v", c.Err)
	}
	p := c.Policies.For(out.method, out.req)
	if p.Err != nil {
		return misuse("bad policy for %v", p.Err)
	}
	k := &chosen{method: out.method, header: c.KeyHeader, observed: p.ObserveOnly}
	if p.Off {
		out.ctx = context.WithValue(out.ctx, chosenKey{}, k)
		return nil
	}

	md, _ := metadata.FromOutgoingContext(out.ctx)
	given := md[k.header]
	if own, ok := out.ctx.Value(ownKey{}).(string); ok {
		given = append(given, own)
		delete(md, wire.KeyHeader)
	}
	if earlier != nil {
		// An interceptor is making a call of its own inside another, whose key
		// is not this one's.
		given = slices.DeleteFunc(given, func(key string) bool { return strings.TrimSpace(key) == earlier.key })
	}
	field := p.KeyInField(out.req)
	if field != "" {
		given = append(given, field)
	}
	if _, err := wire.ParseKeys(given); err != nil {
		return wire.Status(engine.KeyInvalid, err.Error()).Err()
	}

	if len(given) > 0 {
		k.key = strings.TrimSpace(given[len(given)-1])
		k.clock = clockOf(k.key)
	} else if err := out.generate(k, p, md); err != nil {
		return err
	}
	if p.KeyField != 0 && field == "" {
		out.req = p.WithKeyInField(out.req, k.key)
	}
	out.carry(k, md)
	return nil
}

func misuse(format string, args ...any) error {
	return status.Errorf(codes.FailedPrecondition, "idempotency: "+format, args...)
}

// WithKey returns a context whose calls carry the caller's own key.
func WithKey(ctx context.Context, key string) context.Context {
	if wire.IsRepeated(key) && !strings.Contains(key, `"`) {
		key = strconv.Quote(strings.TrimSpace(key)) // or a server would take it for two joined header lines
	}
	// In metadata as well, so that the key is sent even with no interceptor.
	md, _ := metadata.FromOutgoingContext(ctx)
	delete(md, wire.AgeHeader)
	return context.WithValue(withMetadata(ctx, md, wire.KeyHeader, key, clockOf(key)), ownKey{}, key)
}

// WithoutKey hides the key of a call that has reached a handler in process.
func WithoutKey(ctx context.Context) context.Context {
	return context.WithValue(context.WithValue(ctx, ownKey{}, nil), chosenKey{}, nil)
}

// withMetadata changes md, which is a copy of ctx's outgoing metadata or nil.
func withMetadata(ctx context.Context, md metadata.MD, header, key string, c *clock) context.Context {
	if md == nil {
		md = metadata.MD{}
	}
	md[header] = []string{key}
	if ages := c.ages(md[wire.AgeHeader]); len(ages) > 0 {
		md[wire.AgeHeader] = ages
	}
	return metadata.NewOutgoingContext(ctx, md)
}

// KeyedError is the error of a call that had a key.
type KeyedError struct {
	wire.Wrapped
	Key string
}
