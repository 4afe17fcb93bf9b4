// Package engine is a key's whole life, on bytes. It knows no transport and no
// message format: an adapter gives [Engine.Do] an identity, a fingerprint, a
// policy and some [Work], and gets back an answer or a reason.
//
// Read rules.go and then call.go. The first says what happens to a key in each
// state, and the second looks, asks the rules and acts. The rest serves them:
//
//	lease      the only writer of a record that this server owns
//	saver      every final write, first try and retries alike
//	behind     the saves that go on after their callers have been answered
//	Attempt    the context of a handler or a reconciler
//	downstream gives the calls that a handler makes their keys
//	steps      the keys inside a call
//	flights    lets the duplicates on one server share one call
//	waiter     a duplicate's time spent waiting
//	admission  what may start, and what Close waits for
//	Operator   inspecting and settling keys
//
// A claim is a record that says who is running a key. Its owner renews its
// lease while the handler runs. Once the lease has lapsed, the key is unknown.
package engine
