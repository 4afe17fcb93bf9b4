package idempotency

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"slices"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/idempotency/idempotency/internal/core"
	"github.com/idempotency/idempotency/internal/wire"
)

// Key joins the parts of a business key with colons:
//
//	Key("charge", "user123", "1715623400") // "charge:user123:1715623400"
//
// Parts may be any text, and different lists of parts give different keys:
// colons and anything unfit for a header are percent-encoded, and a result over
// 255 characters is replaced by its hash. Parts count exactly as they are spelt, so
// give an id such as a UUID in one form.
//
// An empty part is taken for a field that was never set, which would give two
// operations one key. The result is then a key that gets its call refused.
func Key(parts ...string) string {
	key := KeyWithEmptyParts(parts...)
	if slices.ContainsFunc(parts, func(part string) bool { return part == "" || strings.Contains(part, wire.EmptyPart) }) {
		return wire.EmptyPart + key
	}
	return key
}

// KeyWithEmptyParts is [Key] for parts that are meant to be empty at times. If
// all are, the key is empty.
func KeyWithEmptyParts(parts ...string) string {
	if !slices.ContainsFunc(parts, func(part string) bool { return part != "" }) {
		return ""
	}
	var b []byte
	for i, part := range parts {
		if i > 0 {
			b = append(b, ':')
		}
		for _, c := range []byte(part) {
			if c <= ' ' || c > '~' || c == ':' || c == '%' || c == '"' {
				b = fmt.Appendf(b, "%%%02X", c)
			} else {
				b = append(b, c)
			}
		}
	}
	if len(b) > wire.MaxKeyLen {
		sum := sha256.Sum256(b)
		return "%sha256:" + hex.EncodeToString(sum[:])
	}
	return string(b)
}

// SharedScope is the scope function of a server with a single caller. Whoever
// knows a key gets its answer. The scope is "shared".
func SharedScope(context.Context) (string, error) { return "shared", nil }

// CertificateScope is the scope function of a server with mutual TLS. The scope
// is the name in the client's verified certificate, so it outlasts a renewal:
// the first URI (such as a SPIFFE ID), or else "dns:" and the first DNS name,
// "email:" and the first address, or "subject:" and the subject. Every authority
// that the server trusts must draw on one set of names.
func CertificateScope(ctx context.Context) (string, error) {
	if state := core.TLS(ctx); state != nil && len(state.VerifiedChains) > 0 {
		switch cert := state.VerifiedChains[0][0]; {
		case len(cert.URIs) > 0:
			return cert.URIs[0].String(), nil
		case len(cert.DNSNames) > 0:
			return "dns:" + cert.DNSNames[0], nil
		case len(cert.EmailAddresses) > 0:
			return "email:" + cert.EmailAddresses[0], nil
		case cert.Subject.String() != "":
			return "subject:" + cert.Subject.String(), nil
		}
	}
	return "", status.Error(codes.Unauthenticated, "idempotency: the caller has no verified client certificate with a name")
}

// HeaderScope returns a scope function that reads the caller from the named
// metadata or HTTP header. Use it only behind a proxy that sets that header on every call and
// drops the client's own. A call with no value, or with two different ones, is
// refused.
func HeaderScope(name string) func(context.Context) (string, error) {
	name = strings.ToLower(strings.TrimSpace(name))
	return func(ctx context.Context) (string, error) {
		values := core.Headers(ctx).Values(name)
		for i := range values {
			values[i] = strings.TrimSpace(values[i])
		}
		values = slices.Compact(values)
		if len(values) != 1 || values[0] == "" || wire.IsRepeated(values[0]) {
			return "", status.Errorf(codes.Unauthenticated, "idempotency: the call needs exactly one %s header", name)
		}
		return values[0], nil
	}
}
