package policy

import (
	"errors"
	"fmt"
	"math"
	"strings"

	"github.com/idempotency/idempotency/internal/cow"
	"github.com/idempotency/idempotency/internal/engine"
)

// known is what a server has told its guard that it serves.
type known struct {
	// routes has each HTTP middleware's policy. Several may have one name.
	routes cow.Map[route, *Policy]
	// checked has each name that [Set.CheckServed] has been given.
	checked cow.Map[string, checkedMethod]
}

type route struct {
	name, summary string
	off           bool
}

type checkedMethod struct{ guarded, onGRPC bool }

// AddRoute notes that HTTP requests are served under p.
func (s *Set) AddRoute(p *Policy) {
	s.known.routes.Add(route{p.method, p.summary(), p.Off}, p, math.MaxInt)
}

// Keys is what holds for all the keys that are kept under one record name, whichever
// method or route they are sent to.
type Keys struct {
	// Policy has the shortest TTL of any, and as its unknown TTL the longest that any keeps a key.
	Policy engine.Policy
	// FromCallers says that each key comes from a caller, in a header or a field. Otherwise the
	// server's own code may choose some, in a key function or an operation.
	FromCallers bool
}

// ErrNotServed is why [Set.KeysOf] refuses a name that it does not know.
var ErrNotServed = errors.New("not a method (/pkg.Service/Method), route or operation that this server knows")

// KeysOf fails unless the server has the method, and guards it and all that share its records.
func (s *Set) KeysOf(method string) (Keys, error) {
	keys, found := Keys{Policy: engine.Policy{TTL: math.MaxInt64}, FromCallers: true}, false
	for _, name := range s.sharing(s.RecordName(method)) {
		policies, remote, err := s.serving(name)
		if err != nil {
			return Keys{}, fmt.Errorf("%s is not guarded: %w", name, err)
		}
		for _, p := range policies {
			if p.Off || p.ObserveOnly || p.Err != nil {
				return Keys{}, fmt.Errorf("%s is not guarded: it is off or only observed, or its policy does not fit", name)
			}
			all := &keys.Policy
			all.TTL, all.UnknownTTL = min(all.TTL, p.TTL), max(all.UnknownTTL, p.UnknownTTL, p.TTL)
			all.Lease, all.SingleTransaction = max(all.Lease, p.Lease), all.SingleTransaction || p.SingleTransaction
			keys.FromCallers, found = keys.FromCallers && remote && p.KeyFunc == nil, true
		}
	}
	if !found {
		return Keys{}, fmt.Errorf("%.300q is %w", method, ErrNotServed)
	}
	return keys, nil
}

// serving returns the policies under which a name is served, if it is. remote says that it is
// a gRPC method or a route, and so not an operation.
func (s *Set) serving(name string) (policies []*Policy, remote bool, _ error) {
	for r, p := range s.known.routes.Snapshot() {
		if r.name == name {
			policies = append(policies, p)
		}
	}
	if policies != nil {
		return policies, true, nil
	}

	p, md, all := s.Resolve(name, nil), findMethod(name, nil), s.known.checked.Snapshot()
	declared := md != nil && fullMethodName(md) == name || p.Named && !strings.HasSuffix(name, "*")
	checked, isChecked := all[name]
	switch {
	// A program also links the services that it only calls, so a server's own list counts for more.
	case !isChecked && (all != nil || !declared):
		return nil, false, nil
	case p.Off, p.ObserveOnly:
	case isChecked && !checked.guarded, md != nil && (md.IsStreamingClient() || p.Streams && !p.Named):
		return nil, false, errors.New("it is a stream that takes no key")
	}
	p.SingleTransaction = p.SingleTransaction && !p.Streams
	return []*Policy{p}, md != nil || checked.onGRPC, nil
}
