// Torture tries to make the guard run a call twice, and fails if it can.
//
//	go run ./internal/dev/torture -seed 1 -duration 30s
//
// For each store it starts real Redis or PostgreSQL, three server processes and
// retrying clients, all on loopback, and breaks them while calls are under way.
// The seed fixes each call's script and the order and length of the faults, but
// not how the processes interleave. A store gets more than its share of the
// time if it needs that to meet every kind of fault once.
//
// Effects go to a ledger of files that outlives the servers or, for handlers
// that use Complete, to a table in their own transaction. Neither removes
// duplicates. At the end every key is replayed, unknown keys are settled, and
// these are checked:
//
//  1. No key's effect happened twice.
//  2. No key gave two different final answers, or one that is not its effect's.
//  3. A key is unknown only if its owner was killed, or gave up in Close, while
//     holding it, or its handler ended ambiguously or stopped after a finished
//     step. After settling, none is. The same goes for a step.
//  4. With Complete and WithRerun, or WithSingleTransaction, every effect happened
//     exactly once. A single transaction's key is never unknown. Duplicates race
//     half of those, with own and generated keys, at each isolation level.
//  5. A handler under WithRerun, which leaves the keys of its downstream calls to
//     the client interceptor, had no downstream effect twice. It calls in a loop,
//     with equal requests, with fresh timestamps or concurrently. Only the last
//     two may need the operator, who calls off an operation that is stuck halfway.
//  6. A call that was refused as overloaded ran nothing and left no key unknown.
//  7. A handler of four steps under WithRerun had no step's effect twice, and never
//     succeeded without all four. On PostgreSQL one step uses Complete. Three in
//     four such operations have a reconciler for the others, and retries alone
//     must finish those.
//  8. An order under WithResume, whose client calls once and never returns, ended
//     wholly done, or wholly undone newest first, with each effect and undo once. The
//     operator settles only a charge or a refund that can be neither repeated nor
//     looked up. One fault kills the servers while resumed runs are parked on either
//     side of each step's effect and each undo's. See order.go.
//
// Two of the faults are strikes, which park a call at every point in point.go and
// then kill or freeze its server: before each step, inside it on either side of
// its effect, and after it; on either side of a single transaction's commit; and
// in a save whose answer the client already has. Check 2 holds the settled key to
// that answer. The table counts the calls that were caught at each point.
//
// Check 3 is made with the servers stopped, since a key also looks unknown for
// as long as a live owner cannot renew it. It is made before the replay as well
// as after. Only before, and only under WithReconcile or WithRerun, may a key
// also be unknown because it was taken from a silent owner and then given back.
//
// Servers stop through Guard.Shutdown. A handler that hangs until Shutdown cancels
// it reports that it did nothing, so check 3 fails unless that ending was saved.
//
// No lease can stop a process that freezes between its last look at its context
// and an outside effect. So the ledger acts as a bank with a cancel-if-absent
// query does: asking whether an attempt paid voids that attempt, and no other.
// With -break=no-void the ledger does not, which shows that limit.
//
// The kinds of call are listed in kind.go.
//
// With -losses it makes other rounds, on a standalone Redis, behind Sentinel or on a
// Cluster, with no AOF. Three servers with default settings take calls, while two
// seeded schedules overlap. One flushes, stalls, crashes, restores or fails over Redis,
// or makes it evict. The other freezes servers, and in every second round also kills
// them or shuts them down, and starts others. Keys are the caller's own, generated,
// resumed through KeyFromError, or dated a day ahead or behind. They are repeated at
// random servers throughout, and at the end by a new process. Where servers are
// replaced, the caller's own keys are not repeated. The checks:
//
//  1. No key's effect happened twice.
//  2. The last retry got the first answer or, where servers are replaced, "unknown".
//  3. Every call that began after the last loss ran.
//  4. One call in seven has four steps, under WithRerun and a shorter lease. Check 7
//     above holds for those, and its failures are counted with the other three.
//     A call counts as unknown if it stops for an operator because some of its
//     records may not have been put back.
//
// The exit status is 1 after a violation, and 2 if the run was interrupted,
// could not be made or did no real work.
package main
