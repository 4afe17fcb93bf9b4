package idempotency

import (
	"context"
	"slices"
	"strings"

	"github.com/google/uuid"
	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/retry"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/reflect/protoreflect"
)

type (
	ownKey    struct{}
	chosenKey struct{}
)

// client chooses the keys of outgoing calls.
type client struct {
	config     *config
	err        error
	hasOptions bool
	policies   policies
}

func newClient(opts []Option) *client {
	c := &client{hasOptions: len(opts) > 0}
	c.config, c.err = newConfig(opts)
	return c
}

// outgoing is a call on its way down a client's chain.
type outgoing struct {
	ctx    context.Context
	method string
	req    any
	opts   []grpc.CallOption
	key    string // empty if the method is off
}

// chosen is a call's key, as later interceptors of this package find it in the
// context.
//
// It also poses as per-call credentials, the one thing that gRPC consults after
// the last interceptor. Otherwise one that replaced the metadata would take the
// key away, and the retries would go on without it.
type chosen struct{ method, header, key string }

func (k *chosen) RequireTransportSecurity() bool { return false }

func (k *chosen) GetRequestMetadata(ctx context.Context, _ ...string) (map[string]string, error) {
	if info, _ := credentials.RequestInfoFromContext(ctx); info.Method != k.method ||
		len(metadata.ValueFromOutgoingContext(ctx, k.header)) > 0 {
		return nil, nil
	}
	return map[string]string{k.header: k.key}, nil
}

func misuse(format string, args ...any) (outgoing, error) {
	return outgoing{}, status.Errorf(codes.FailedPrecondition, "idempotency: "+format, args...)
}

// addKey returns the call with its key.
func (c *client) addKey(out outgoing) (outgoing, error) {
	earlier, _ := out.ctx.Value(chosenKey{}).(*chosen)
	if earlier != nil && earlier.method == out.method {
		if c.hasOptions {
			return misuse("a UnaryClientInterceptor with options must come before this package's other interceptors")
		}
		k := *earlier
		if k.key == "" {
			return out, nil
		}
		// An interceptor in between may have changed or dropped the key.
		md, _ := metadata.FromOutgoingContext(out.ctx)
		if sent := md[k.header]; len(sent) > 0 {
			k.key = sent[len(sent)-1]
		}
		return out.with(&k, md), nil
	}
	if c.err != nil {
		return misuse("bad client option: %v", c.err)
	}
	p := c.policies.lookup(c.config, out.method, out.req)
	if p.err != nil {
		return misuse("bad policy for %v", p.err)
	}
	k := &chosen{method: out.method, header: c.config.keyHeader}
	if p.off {
		out.ctx = context.WithValue(out.ctx, chosenKey{}, k)
		return out, nil
	}

	md, _ := metadata.FromOutgoingContext(out.ctx)
	given := md[k.header]
	if own, ok := out.ctx.Value(ownKey{}).(string); ok {
		given = append(given, own)
		delete(md, KeyHeader)
	}
	if earlier != nil {
		// An interceptor is making a call of its own inside another, whose key
		// is not this one's.
		given = slices.DeleteFunc(given, func(key string) bool { return strings.TrimSpace(key) == earlier.key })
	}
	field := p.keyInField(out.req)
	if field != "" {
		given = append(given, field)
	}
	if _, err := parseKeys(given); err != nil {
		return outgoing{}, keyInvalid(err).status.Err()
	}

	switch {
	case len(given) > 0:
		k.key = strings.TrimSpace(given[len(given)-1])
	case len(md[retry.AttemptMetadataKey]) > 0:
		return misuse("this interceptor is inside a retry interceptor, so each attempt would get a new key; " +
			"put it before the retry interceptor in the chain, or use ContextWithKey. The first attempt may have taken effect")
	default:
		k.key = uuid.NewString()
	}
	if p.keyField != 0 && field == "" {
		out.req = withField(out.req, p.keyField, k.key)
	}
	return out.with(k, md), nil
}

// with returns the call carrying k. md is a copy of its metadata, or nil.
func (out outgoing) with(k *chosen, md metadata.MD) outgoing {
	out.ctx, out.key = context.WithValue(setOutgoing(out.ctx, md, k.header, k.key), chosenKey{}, k), k.key
	// First, so that the caller's own per-call credentials win.
	out.opts = slices.Concat([]grpc.CallOption{grpc.PerRPCCredentials(k)}, out.opts)
	return out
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
