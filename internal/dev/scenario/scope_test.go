package scenario_test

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
	"github.com/idempotency/idempotency/internal/dev/rig"
)

func TestCallerWithNoScopeIsRefused(t *testing.T) {
	for name, tc := range map[string]struct {
		scope string
		err   error
		want  codes.Code
	}{
		"empty":    {"", nil, codes.Unauthenticated},
		"too long": {strings.Repeat("x", 16<<10+1), nil, codes.Unauthenticated},
		"an error": {"alice", rig.ErrStoreCut, codes.Unauthenticated},
		"a status": {"alice", status.Error(codes.PermissionDenied, "no"), codes.PermissionDenied},
	} {
		rig.SimulateCase(t, name, func(t *testing.T, r *rig.Service) {
			r.Scope = func(context.Context) (string, error) { return tc.scope, tc.err }
			a := r.Replica()
			rig.WantNoText(t, a.Charge("k").WantCode(tc.want).Err.Error(), rig.ErrStoreCut.Error())
			rig.WantEqual(t, "store calls", a.Store.Calls.Load(), 0)
			a.Charge().WantFresh(1)
		})
	}
}

func TestHeaderScope(t *testing.T) {
	rig.Simulate(t, func(t *testing.T, r *rig.Service) {
		r.Scope = idempotency.HeaderScope("X-User")
		a := r.Replica()
		as := func(users ...string) rig.Result {
			return a.ChargeIn(rig.WithKeys(metadata.NewOutgoingContext(t.Context(), metadata.MD{"x-user": users}), "k"))
		}
		as("alice").WantFresh(1)
		as(" alice", "alice ").WantReplay(1)
		as("Alice").WantFresh(2)
		for _, users := range [][]string{nil, {""}, {" "}, {"alice", "bob"}, {"alice", "bob", "alice"}, {"", "alice"}} {
			as(users...).WantCode(codes.Unauthenticated)
		}
		r.WantRuns(2)
	})
}

// issueCertificate signs with issuer, or if that is nil, with the new key itself.
func issueCertificate(template x509.Certificate, issuer *tls.Certificate) tls.Certificate {
	public, private, _ := ed25519.GenerateKey(nil)
	template.NotAfter = time.Now().Add(time.Hour)
	if issuer == nil {
		issuer = &tls.Certificate{Leaf: &template, PrivateKey: private}
	}
	der := rig.Must(x509.CreateCertificate(rand.Reader, &template, issuer.Leaf, public, issuer.PrivateKey))
	return tls.Certificate{Certificate: [][]byte{der}, PrivateKey: private, Leaf: rig.Must(x509.ParseCertificate(der))}
}

func TestCertificateScope(t *testing.T) {
	rig.Simulate(t, func(t *testing.T, r *rig.Service) {
		ca := issueCertificate(x509.Certificate{
			Subject: pkix.Name{CommonName: "ca"}, IsCA: true, BasicConstraintsValid: true, KeyUsage: x509.KeyUsageCertSign,
		}, nil)
		roots := x509.NewCertPool()
		roots.AddCert(ca.Leaf)
		r.Scope = idempotency.CertificateScope
		r.Replica().Charge("k").WantCode(codes.Unauthenticated)

		serve := func(auth tls.ClientAuthType) *rig.Replica {
			own := issueCertificate(x509.Certificate{DNSNames: []string{"replica"}}, &ca)
			r.ServerOptions = []grpc.ServerOption{grpc.Creds(credentials.NewTLS(&tls.Config{
				Certificates: []tls.Certificate{own}, ClientCAs: roots, ClientAuth: auth,
			}))}
			return r.Replica()
		}
		charge := func(p *rig.Replica, certs ...tls.Certificate) rig.Result {
			return p.Dial(grpc.WithTransportCredentials(credentials.NewTLS(&tls.Config{RootCAs: roots, Certificates: certs}))).Charge("k")
		}
		a := serve(tls.VerifyClientCertIfGiven)
		subject, emails, hosts := pkix.Name{CommonName: "alice"}, []string{"alice@example.com"}, []string{"alice.example"}
		uris := []*url.URL{rig.Must(url.Parse("spiffe://example.com/alice"))}
		run := 0
		for scope, names := range map[string]x509.Certificate{
			"spiffe://example.com/alice": {Subject: subject, EmailAddresses: emails, DNSNames: hosts, URIs: uris},
			"dns:alice.example":          {Subject: subject, EmailAddresses: emails, DNSNames: hosts},
			"email:alice@example.com":    {Subject: subject, EmailAddresses: emails},
			"subject:CN=alice":           {Subject: subject},
		} {
			run++
			charge(a, issueCertificate(names, &ca)).WantFresh(run)
			charge(a, issueCertificate(names, &ca)).WantReplay(run) // a renewal
			rig.WantEqual(t, scope, rig.Must(a.Guard.Inspect(t.Context(), scope, rig.ChargeMethod, "k")).State, idempotency.StateDone)
		}

		charge(a).WantCode(codes.Unauthenticated)
		charge(a, issueCertificate(x509.Certificate{}, &ca)).WantCode(codes.Unauthenticated)
		unverified := issueCertificate(x509.Certificate{URIs: uris}, &ca)
		charge(serve(tls.RequireAnyClientCert), unverified).WantCode(codes.Unauthenticated)
		r.WantRuns(run)
	})
}
