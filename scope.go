package idempotency

import (
	"context"
	"slices"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"
)

// SharedScope is the scope function of a server with a single caller. Whoever
// knows a key gets its answer. The scope is "shared".
func SharedScope(context.Context) (string, error) { return "shared", nil }

// CertificateScope is the scope function of a server with mutual TLS. The scope
// is the name in the client's verified certificate, so it outlasts a renewal:
// the first URI (such as a SPIFFE ID), or else "dns:" and the first DNS name,
// "email:" and the first address, or "subject:" and the subject. Every authority
// that the server trusts must draw on one set of names.
func CertificateScope(ctx context.Context) (string, error) {
	if p, ok := peer.FromContext(ctx); ok {
		if info, ok := p.AuthInfo.(credentials.TLSInfo); ok && len(info.State.VerifiedChains) > 0 {
			switch cert := info.State.VerifiedChains[0][0]; {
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
	}
	return "", status.Error(codes.Unauthenticated, "idempotency: the caller has no verified client certificate with a name")
}

// HeaderScope returns a scope function that reads the caller from the named
// metadata. Use it only behind a proxy that sets that header on every call and
// drops the client's own. A call with no value, or with two different ones, is
// refused.
func HeaderScope(name string) func(context.Context) (string, error) {
	name = strings.ToLower(strings.TrimSpace(name))
	return func(ctx context.Context) (string, error) {
		values := metadata.ValueFromIncomingContext(ctx, name)
		for i := range values {
			values[i] = strings.TrimSpace(values[i])
		}
		if values = slices.Compact(values); len(values) != 1 || values[0] == "" {
			return "", status.Errorf(codes.Unauthenticated, "idempotency: the call needs exactly one %s header", name)
		}
		return values[0], nil
	}
}
