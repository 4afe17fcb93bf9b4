// Package bulk lets one of this module's stores save many answers in one call,
// which spares each a goroutine.
package bulk

import (
	"context"

	"github.com/idempotency/idempotency/store"
)

// Save is the arguments of a Put of a small answer in place of its owner's claim.
type Save struct {
	ID   store.ID
	Old  store.Version
	Next store.Record
	// Written says that it has been done, and Err that it may or may not have been.
	// With neither, it has met another record, and a Put finds out which.
	Written bool
	Err     error
}

// Func tries each save once, and returns by ctx's deadline.
type Func func(ctx context.Context, saves []Save)

// Offer is what a store embeds. It exports nothing, so a public type can do that.
type Offer struct {
	by   store.Store
	save *Func // a pointer, so that the store stays comparable
}

// NewOffer returns the offer of the store by.
func NewOffer(by store.Store, save Func) Offer { return Offer{by, &save} }

func (o *Offer) offer() *Offer { return o }

// Of returns the function that st offers, or nil. A type that embeds a store does
// not inherit its offer, since its own Put must not be bypassed.
func Of(st store.Store) Func {
	if s, ok := st.(interface{ offer() *Offer }); ok && s.offer().by == st {
		return *s.offer().save
	}
	return nil
}
