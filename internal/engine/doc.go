// Package engine is a key's whole life, on bytes. It knows no transport and no
// message format: package core gives [Engine.Do] an identity, a fingerprint, a
// policy and some [Work], and gets back an answer or a reason.
//
// A claim is a record that says who is running a key. Its owner renews its lease
// while the handler runs. Once the lease has lapsed, the key is unknown.
//
// Read these first:
//
//	rules.go   what happens to a key in each state, as pure functions
//	call.go    the loop that reads a key, asks the rules and acts
//	run.go     running the handler, and choosing its caller's reply
//	save.go    who writes a key's record, and when
//
// The other files serve them:
//
//	lease.go       holding and renewing a claim
//	attempt.go     the context of a handler or a reconciler
//	commit.go      answers that a handler saves in its own transaction
//	single.go      calls that need no claim
//	steps.go       the keys inside a call
//	gather.go      writes that share a round trip
//	undo.go        undoing them after a definite error
//	resume.go      retries that a server makes by itself
//	downstream.go  the keys of the calls that a handler makes
//	flights.go     duplicates on one server, which share one call
//	waiter.go      a duplicate's wait
//	admission.go   what may start, and what Close waits for
//	observe.go     what would have become of a call that ran without the guard
//	notes.go       what servers share about such calls
//	operator.go    inspecting and settling keys
//	cancel.go      asking about a key, and cancelling one that has not run
package engine
