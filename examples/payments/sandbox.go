package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"
)

const (
	cardLimitCents = 1_000_000
	tooBigToShip   = "piano"
)

// sandbox stands for a warehouse, a bank, a carrier, a mail server and a message broker.
// It is in memory, and is not part of the set-up.
type sandbox struct {
	mu       sync.Mutex
	accounts map[string]*account // by caller
	events   []event
}

// account is what the partners have done for one caller.
type account struct {
	holds, refunds, parcels []string // by ref
	charges                 []bankCharge
	voided                  []bankAttempt
	emails                  []string // by order
}

type bankCharge struct{ ref, id string }

type bankAttempt struct {
	ref     string
	attempt int64
}

// with calls use with the account of ctx's caller.
func (s *sandbox) with(ctx context.Context, use func(*account)) error {
	caller, err := callerName(ctx)
	if err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.accounts == nil {
		s.accounts = map[string]*account{}
	}
	if s.accounts[caller] == nil {
		s.accounts[caller] = &account{}
	}
	use(s.accounts[caller])
	return nil
}

func addOnce[T comparable](list *[]T, item T) {
	if !slices.Contains(*list, item) {
		*list = append(*list, item)
	}
}

func (s *sandbox) reserve(ctx context.Context, ref, _ string) error {
	return s.with(ctx, func(a *account) { addOnce(&a.holds, ref) })
}

func (s *sandbox) release(ctx context.Context, ref string) error {
	return s.with(ctx, func(a *account) { a.holds = slices.DeleteFunc(a.holds, func(held string) bool { return held == ref }) })
}

func (s *sandbox) charge(ctx context.Context, ref string, attempt, cents int64) (id string, err error) {
	if cents > cardLimitCents {
		return "", errDeclined
	}
	err = s.with(ctx, func(a *account) {
		if !slices.Contains(a.voided, bankAttempt{ref, attempt}) {
			id = newID("charge_")
			a.charges = append(a.charges, bankCharge{ref, id})
		}
	})
	if err == nil && id == "" {
		err = errors.New("the attempt has been voided")
	}
	return id, err
}

func (s *sandbox) findOrVoid(ctx context.Context, ref string, attempt int64) (id string, err error) {
	err = s.with(ctx, func(a *account) {
		addOnce(&a.voided, bankAttempt{ref, attempt})
		if i := slices.IndexFunc(a.charges, func(c bankCharge) bool { return c.ref == ref }); i >= 0 {
			id = a.charges[i].id
		}
	})
	if err == nil && id == "" {
		err = errNoSuchCharge
	}
	return id, err
}

func (s *sandbox) refund(ctx context.Context, ref, _ string) error {
	return s.with(ctx, func(a *account) { addOnce(&a.refunds, ref) })
}

func (s *sandbox) ship(ctx context.Context, ref, item string) error {
	if item == tooBigToShip {
		return errCannotShip
	}
	return s.with(ctx, func(a *account) { addOnce(&a.parcels, ref) })
}

func (s *sandbox) email(ctx context.Context, orderID string) error {
	return s.with(ctx, func(a *account) { a.emails = append(a.emails, orderID) })
}

// publish drops a repeat, as a broker that is given a message id does.
func (s *sandbox) publish(_ context.Context, e event) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	addOnce(&s.events, e)
	return nil
}

// await returns once done reports true. It calls done with s locked.
func (s *sandbox) await(ctx context.Context, what string, done func() bool) error {
	for {
		s.mu.Lock()
		happened := done()
		s.mu.Unlock()
		if happened {
			return nil
		}
		select {
		case <-time.After(relayInterval / 10):
		case <-ctx.Done():
			return fmt.Errorf("%s did not arrive here; does another copy of this program share the store? %w", what, ctx.Err())
		}
	}
}

func (s *sandbox) awaitEvent(ctx context.Context, id string) error {
	return s.await(ctx, "the event for "+id, func() bool {
		return slices.ContainsFunc(s.events, func(e event) bool { return e.ID == id })
	})
}

// awaitEmail returns the order that the caller's first email is about.
func (s *sandbox) awaitEmail(ctx context.Context, caller string) (orderID string, err error) {
	err = s.await(ctx, "the order's email", func() bool {
		if a := s.accounts[caller]; a != nil && len(a.emails) > 0 {
			orderID = a.emails[0]
		}
		return orderID != ""
	})
	return orderID, err
}

// tally counts one caller's effects outside the service.
type tally struct{ holds, charges, refunds, parcels, emails int }

func (s *sandbox) tally(caller string) tally {
	s.mu.Lock()
	defer s.mu.Unlock()
	a := s.accounts[caller]
	if a == nil {
		return tally{}
	}
	return tally{len(a.holds), len(a.charges), len(a.refunds), len(a.parcels), len(a.emails)}
}

func (t tally) String() string {
	return fmt.Sprintf("stock holds %d, charges %d, refunds %d, parcels %d, emails %d", t.holds, t.charges, t.refunds, t.parcels, t.emails)
}
