// Package simulation generates handlers as small programs, and runs each through
// duplicates and faults. It uses only the public API, in one process, on the fake
// clock of testing/synctest. A failure is shrunk, and printed with a log of its run.
//
//	go test ./internal/dev/simulation -rapid.seed 7 -rapid.checks 100000
//
// A seed fixes the scenarios. The guard's jitter still varies between runs, so a
// failure that depends on it may shrink badly.
//
// The generated handlers follow the manual: they never say that nothing happened
// after an effect of their own, and they branch only on what a step has returned.
// They are careless in every other way.
//
// Where to add a feature:
//
//	program_test.go     the statements of a handler, and how each is printed
//	interpret_test.go   how each statement runs
//	scenario_test.go    policies, and the events that happen to a call
//	generate_test.go    how all of those are drawn
//	invariant_test.go   what must hold, with each exception that the manual makes
//	world_test.go       plays a scenario, and keeps what the invariants need
//	server_test.go      a guard in a process that can crash or lose its store
//	transport_test.go   gRPC, streams, Connect, net/http and Do
//	database_test.go    the store, with PostgreSQL's transactions and Redis's losses
//	bank_test.go        where effects happen, and what a reconciler can find out
//	downstream_test.go  a second guarded service
//	cancel_test.go      Guard.Cancel, racing with a scenario's calls
//	order_test.go       WithResume and WithUndo, with a client that may never return
package simulation
