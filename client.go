package idempotency

import (
	"context"
	"errors"
	"strings"

	"github.com/google/uuid"
	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/retry"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/reflect/protoreflect"
)

// UnaryClientInterceptor returns an interceptor that gives each call a random
// UUID as its key, unless it has one from [ContextWithKey], its metadata or its
// key field. The key is kept across gRPC's built-in retries and those of any
// interceptor later in the chain. Placed after go-grpc-middleware's retry, it
// fails the second attempt instead of making a second key.
//
// If an option is bad, each call fails with an error that names it.
func UnaryClientInterceptor(opts ...Option) grpc.UnaryClientInterceptor {
	c := newClient(opts)
	return func(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoker grpc.UnaryInvoker, opts ...grpc.CallOption) error {
		ctx, req, key, err := c.addKey(ctx, method, req)
		if err != nil {
			return err
		}
		return withKey(invoker(ctx, method, req, reply, cc, opts...), key)
	}
}

// ContextWithKey gives the caller's own key to one operation. Use it to keep a
// key across restarts, or to resume a call with the key from [KeyFromError]. It
// replaces any key that ctx had.
func ContextWithKey(ctx context.Context, key string) context.Context {
	// In metadata as well, so that the key is sent even with no interceptor.
	md, _ := metadata.FromOutgoingContext(ctx)
	return context.WithValue(setOutgoing(ctx, md, KeyHeader, key), ownKey{}, key)
}

// KeyFromError returns the key of a call that failed in any way, and false if
// the call had none or did not pass through this package's client interceptors.
func KeyFromError(err error) (string, bool) {
	var keyed keyedError
	ok := errors.As(err, &keyed)
	return keyed.key, ok
}

type keyedError struct {
	marked
	key string
}

func withKey(err error, key string) error {
	if err == nil || key == "" {
		return err
	}
	return keyedError{marked{err}, key}
}

type (
	ownKey     struct{}
	decidedKey struct{}
)

// decided is left in the context for a second interceptor of this package.
type decided struct{ method, key string }

type client struct {
	config   *config
	err      error
	policies policies
}

func newClient(opts []Option) *client {
	c := &client{}
	c.config, c.err = newConfig(opts)
	return c
}

// addKey returns the context and request to send, and the key, which is empty
// if the method is off.
func (c *client) addKey(ctx context.Context, method string, req any) (context.Context, any, string, error) {
	if d, ok := ctx.Value(decidedKey{}).(*decided); ok && d.method == method {
		return ctx, req, d.key, nil
	}
	if c.err != nil {
		return nil, nil, "", status.Errorf(codes.FailedPrecondition, "idempotency: bad client option: %v", c.err)
	}
	p := c.policies.lookup(c.config, method, req)
	if p.err != nil {
		return nil, nil, "", status.Errorf(codes.FailedPrecondition, "idempotency: bad policy for %v", p.err)
	}
	if p.off {
		return context.WithValue(ctx, decidedKey{}, &decided{method: method}), req, "", nil
	}

	header := c.config.keyHeader
	md, _ := metadata.FromOutgoingContext(ctx)
	given := md[header]
	if own, ok := ctx.Value(ownKey{}).(string); ok {
		given = append(given, own)
		delete(md, KeyHeader)
	}
	field := p.keyInField(req)
	if field != "" {
		given = append(given, field)
	}
	if _, err := parseKeys(given); err != nil {
		return nil, nil, "", keyInvalid(err).status.Err()
	}

	var key string
	switch {
	case len(given) > 0:
		key = strings.TrimSpace(given[len(given)-1])
	case len(md[retry.AttemptMetadataKey]) > 0:
		return nil, nil, "", status.Error(codes.FailedPrecondition, "idempotency: this interceptor is inside a retry "+
			"interceptor, so each attempt would get a new key; put it before the retry interceptor in the chain. "+
			"The first attempt may have taken effect")
	default:
		key = uuid.NewString()
	}
	if p.keyField != 0 && field == "" {
		req = withField(req, p.keyField, key)
	}
	return context.WithValue(setOutgoing(ctx, md, header, key), decidedKey{}, &decided{method, key}), req, key, nil
}

// setOutgoing changes md, which is a copy of ctx's outgoing metadata or nil.
func setOutgoing(ctx context.Context, md metadata.MD, name, value string) context.Context {
	if md == nil {
		md = metadata.MD{}
	}
	md[name] = []string{value}
	return metadata.NewOutgoingContext(ctx, md)
}

// withField returns a shallow copy of req with a string field set.
func withField(req any, number protoreflect.FieldNumber, value string) any {
	m, ok := asMessage(req)
	if !ok {
		return req
	}
	from := m.ProtoReflect()
	to := from.New()
	for fd, v := range from.Range {
		to.Set(fd, v)
	}
	to.SetUnknown(from.GetUnknown())
	to.Set(to.Descriptor().Fields().ByNumber(number), protoreflect.ValueOfString(value))
	return asGoValue(to.Interface())
}
