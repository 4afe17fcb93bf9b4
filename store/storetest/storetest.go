// Package storetest checks a [store.Store] against its contract.
//
//	func TestConformance(t *testing.T) {
//		storetest.Run(t, func(t *testing.T) store.Store { return mystore.New() })
//	}
//
// The suite cannot fill, hang or damage a store, nor open a [store.Tx], and it
// sets no bound on a page's size. What the contract says about those is left
// to each store's own tests.
package storetest

import (
	"testing"

	"github.com/idempotency/idempotency/store"
)

// Run runs the suite as subtests of t, one after another, in a few seconds.
//
// Each subtest calls newStore once. The store may be shared with other tests
// and hold other records: the suite uses random IDs, and what it writes expires
// within three hours. The store's clock must advance with real time.
//
// The model-based subtest plays fixed seeds. With any flag of
// pgregory.net/rapid, such as -rapid.checks=5000, it explores new ones instead
// and shrinks a failure.
func Run(t *testing.T, newStore func(t *testing.T) store.Store) {
	t.Helper()
	for _, test := range []struct {
		name string
		run  func(*testing.T, store.Store)
	}{
		{"Swap", testSwap},
		{"Repeats", testRepeats},
		{"LateArrivals", testLateArrivals},
		{"SimilarIDs", testSimilarIDs},
		{"Data", testData},
		{"EndedContext", testEndedContext},
		{"Lease", testLease},
		{"Expiry", testExpiry},
		{"UnseenExpiry", testUnseenExpiry},
		{"OneWinner", testOneWinner},
		{"NoLostUpdate", testNoLostUpdate},
		{"ConcurrentKeys", testConcurrentKeys},
		{"Scan", testScan},
		{"IndexedScan", testIndexedScan},
		{"Model", testModel},
	} {
		t.Run(test.name, func(t *testing.T) { test.run(t, newStore(t)) })
	}
}
