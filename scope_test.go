package idempotency_test

import (
	"context"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"net/url"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/idempotency/idempotency"
)

func TestCallerWithNoScopeIsRefused(t *testing.T) {
	for name, tc := range map[string]struct {
		scope string
		err   error
		want  codes.Code
	}{
		"empty":    {"", nil, codes.Unauthenticated},
		"too long": {strings.Repeat("x", 16<<10+1), nil, codes.Unauthenticated},
		"an error": {"alice", errCut, codes.Unauthenticated},
		"a status": {"alice", status.Error(codes.PermissionDenied, "no"), codes.PermissionDenied},
	} {
		simulateCase(t, name, func(t *testing.T, r *rig) {
			r.scope = func(context.Context) (string, error) { return tc.scope, tc.err }
			a := r.replica()
			wantNoText(t, a.charge("k").wantCode(tc.want).err.Error(), errCut.Error())
			wantEqual(t, "store calls", a.link.calls.Load(), 0)
			a.charge().wantFresh(1)
		})
	}
}

func TestHeaderScope(t *testing.T) {
	simulate(t, func(t *testing.T, r *rig) {
		r.scope = idempotency.HeaderScope("X-User")
		a := r.replica()
		as := func(users ...string) result {
			return a.chargeIn(keyed(metadata.NewOutgoingContext(t.Context(), metadata.MD{"x-user": users}), "k"))
		}
		as("alice").wantFresh(1)
		as(" alice", "alice ").wantReplay(1)
		as("Alice").wantFresh(2)
		for _, users := range [][]string{nil, {""}, {" "}, {"alice", "bob"}, {"alice", "bob", "alice"}, {"", "alice"}} {
			as(users...).wantCode(codes.Unauthenticated)
		}
		r.wantRuns(2)
	})
}

// issueCertificate signs with issuer, or if that is nil, with the new key itself.
func issueCertificate(template x509.Certificate, issuer *tls.Certificate) tls.Certificate {
	public, private, _ := ed25519.GenerateKey(nil)
	template.NotAfter = time.Now().Add(time.Hour)
	if issuer == nil {
		issuer = &tls.Certificate{Leaf: &template, PrivateKey: private}
	}
	der := must(x509.CreateCertificate(rand.Reader, &template, issuer.Leaf, public, issuer.PrivateKey))
	return tls.Certificate{Certificate: [][]byte{der}, PrivateKey: private, Leaf: must(x509.ParseCertificate(der))}
}

func TestCertificateScope(t *testing.T) {
	simulate(t, func(t *testing.T, r *rig) {
		ca := issueCertificate(x509.Certificate{
			Subject: pkix.Name{CommonName: "ca"}, IsCA: true, BasicConstraintsValid: true, KeyUsage: x509.KeyUsageCertSign,
		}, nil)
		roots := x509.NewCertPool()
		roots.AddCert(ca.Leaf)
		r.scope = idempotency.CertificateScope
		r.replica().charge("k").wantCode(codes.Unauthenticated)

		serve := func(auth tls.ClientAuthType) *replica {
			own := issueCertificate(x509.Certificate{DNSNames: []string{"replica"}}, &ca)
			r.serverOptions = []grpc.ServerOption{grpc.Creds(credentials.NewTLS(&tls.Config{
				Certificates: []tls.Certificate{own}, ClientCAs: roots, ClientAuth: auth,
			}))}
			return r.replica()
		}
		charge := func(p *replica, certs ...tls.Certificate) result {
			return p.dial(grpc.WithTransportCredentials(credentials.NewTLS(&tls.Config{RootCAs: roots, Certificates: certs}))).charge("k")
		}
		a := serve(tls.VerifyClientCertIfGiven)
		subject, emails, hosts := pkix.Name{CommonName: "alice"}, []string{"alice@example.com"}, []string{"alice.example"}
		uris := []*url.URL{must(url.Parse("spiffe://example.com/alice"))}
		run := 0
		for scope, names := range map[string]x509.Certificate{
			"spiffe://example.com/alice": {Subject: subject, EmailAddresses: emails, DNSNames: hosts, URIs: uris},
			"dns:alice.example":          {Subject: subject, EmailAddresses: emails, DNSNames: hosts},
			"email:alice@example.com":    {Subject: subject, EmailAddresses: emails},
			"subject:CN=alice":           {Subject: subject},
		} {
			run++
			charge(a, issueCertificate(names, &ca)).wantFresh(run)
			charge(a, issueCertificate(names, &ca)).wantReplay(run) // a renewal
			wantEqual(t, scope, must(a.guard.Inspect(t.Context(), scope, chargeMethod, "k")).State, idempotency.StateDone)
		}

		charge(a).wantCode(codes.Unauthenticated)
		charge(a, issueCertificate(x509.Certificate{}, &ca)).wantCode(codes.Unauthenticated)
		unverified := issueCertificate(x509.Certificate{URIs: uris}, &ca)
		charge(serve(tls.RequireAnyClientCert), unverified).wantCode(codes.Unauthenticated)
		r.wantRuns(run)
	})
}
