package policy

import (
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"

	"google.golang.org/grpc"

	"github.com/idempotency/idempotency/internal/engine"
)

// Served is how one of a server's methods is guarded.
type Served struct {
	Method               string
	Guarded, KeyRequired bool
	Observed             bool
	Summary              string
}

// CheckServed returns the policy of each of the services' methods and of each other
// name, in order. It fails if a policy names none of them, or does not fit.
func (s *Set) CheckServed(services map[string]grpc.ServiceInfo, others []string) ([]Served, error) {
	kinds := map[string]grpc.MethodInfo{}
	for service, info := range services {
		for _, method := range info.Methods {
			kinds["/"+service+"/"+method.Name] = method
		}
	}

	var list []Served
	var errs []error
	unused := maps.Clone(s.Named)
	methods := slices.AppendSeq(slices.Clone(others), maps.Keys(kinds))
	slices.Sort(methods)
	for _, method := range slices.Compact(methods) {
		service, _ := cutMethod(method)
		delete(unused, method)
		delete(unused, service+"*")

		p, served := s.Resolve(method, nil), Served{Method: method}
		kind, onGRPC := kinds[method]
		md := findMethod(method, nil)
		errs = append(errs, p.Err)
		switch {
		case p.Off:
			served.Summary = "off"
		case !onGRPC && md != nil && (md.IsStreamingClient() || md.IsStreamingServer()):
			served.Summary = "not guarded: a stream that grpc-go does not serve"
			if p.Named {
				errs = append(errs, fmt.Errorf("%s: a stream can be guarded only on a grpc-go server", method))
			}
		case kind.IsClientStream:
			served.Summary = "not guarded: a client stream"
			if p.Named {
				errs = append(errs, fmt.Errorf("%s: %w", method, errClientStream))
			}
		case kind.IsServerStream && !p.Named:
			served.Summary = "not guarded: a server stream that no policy names"
		default:
			p.SingleTransaction = p.SingleTransaction && !kind.IsServerStream
			served.Guarded, served.KeyRequired, served.Summary = !p.ObserveOnly, p.Required && !p.ObserveOnly, p.summary()
			served.Observed = p.ObserveOnly
		}
		list = append(list, served)
		s.known.checked.Add(method, checkedMethod{served.Guarded, onGRPC}, math.MaxInt)
	}
	for _, name := range slices.Sorted(maps.Keys(unused)) {
		errs = append(errs, fmt.Errorf("ForMethod(%q) names nothing that is served; "+
			"correct it, or if it is an operation or a route, pass its name to Check", name))
	}
	return list, errors.Join(errs...)
}

// summary has the key, the TTL and whatever else differs from the defaults.
func (p *Policy) summary() string {
	var parts []string
	add := func(applies bool, format string, args ...any) {
		if applies {
			parts = append(parts, fmt.Sprintf(format, args...))
		}
	}
	add(p.ObserveOnly, "observe only")
	add(p.Required, "key required")
	add(!p.Required, "key optional")
	add(true, "ttl %v", p.TTL)
	add(p.UnknownTTL != Defaults.UnknownTTL, "unknown ttl %v", max(p.UnknownTTL, p.TTL))
	add(p.RecordName() != p.method, "records under %s", p.name)
	add(p.KeyField != 0 || p.Output == nil && p.keyFieldName != "", "key field %s", p.keyFieldName)
	add(p.KeyFunc != nil, "key function")
	add(p.Recovery == engine.Rerun && p.Resume == nil, "rerun")
	add(p.Resume != nil, "resume")
	add(p.Recovery == engine.Reconcile, "reconcile")
	add(p.MaxAttempts != 0, "max reruns %d", p.MaxAttempts-1)
	add(p.SingleTransaction, "single transaction")
	add(p.RejectDuplicates, "reject duplicates")
	add(p.NoFingerprint, "no fingerprint")
	add(len(p.ignoredPaths) > 0, "ignored fields %v", p.ignoredPaths)
	add(p.Retryable != 0, "retryable codes %v", p.Retryable.List())
	add(p.Lease != Defaults.Lease, "lease %v", p.Lease)
	add(p.Wait != Defaults.Wait, "wait %v", p.Wait)
	add(p.Grace != Defaults.Grace, "grace %v", p.Grace)
	add(p.MaxAbandoned != Defaults.MaxAbandoned, "max abandoned %d", p.MaxAbandoned)
	add(p.MaxAnswer != Defaults.MaxAnswer, "max answer size %d", p.MaxAnswer)
	return strings.Join(parts, ", ")
}
