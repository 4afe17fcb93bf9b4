package simulation

import (
	"cmp"
	"context"
	"fmt"
	"strings"
	"time"

	"google.golang.org/grpc/codes"

	"github.com/idempotency/idempotency"
)

const (
	lease = 10 * time.Second // the default
	ttl   = 30 * time.Minute
	// tick is how long a message takes to reach the bank or the store, or to come back.
	tick        = time.Millisecond
	serverCount = 3
)

// scenario is one call: its handler, and all that happens to it.
type scenario struct {
	transport transport
	// dated says that retries give the key's age, as the Go client's do for a generated key.
	dated   bool
	handler function
	// first is the first call, and events is what follows it.
	first  call
	events []timedEvent
	// resumed says that the scenario is an order. Only an order has traps.
	resumed bool
	traps   []trap
	// transactions says that an order has one.
	transactions bool
}

// GoString is how rapid prints a scenario.
func (s scenario) GoString() string {
	text := fmt.Sprintf("\n%s handler%s %v\n%v", s.transport.name, when(s.dated, " with a dated key"), s.handler, s.first)
	for _, e := range s.events {
		text += fmt.Sprintf("\nafter %v: %v", e.after, e.event)
	}
	for _, t := range s.traps {
		text += fmt.Sprintf("\n%v", t)
	}
	return text
}

// recovery is how a function's unknown key is settled. The empty one is by an operator.
type recovery string

const (
	rerun             recovery = "WithRerun"
	reconcile         recovery = "WithReconcile"
	singleTransaction recovery = "WithSingleTransaction"
)

type policy struct {
	recovery  recovery
	retryable bool // ResourceExhausted is a retryable code
	maxRuns   int  // one more than WithMaxReruns, or 0 for no limit
}

func (p policy) String() string {
	return cmp.Or(string(p.recovery), "default") + when(p.retryable, ", WithRetryableCodes") +
		when(p.maxRuns > 0, fmt.Sprintf(", WithMaxReruns(%d)", p.maxRuns-1))
}

func (p policy) options(w *world) (opts []idempotency.Option) {
	switch p.recovery {
	case rerun:
		opts = append(opts, idempotency.WithRerun())
	case reconcile:
		opts = append(opts, idempotency.WithReconcile(func(ctx context.Context, _ any) (idempotency.Verdict, error) {
			call, _ := idempotency.FromContext(ctx)
			return w.investigate(call, false)
		}))
	case singleTransaction:
		opts = append(opts, idempotency.WithSingleTransaction())
	}
	if p.retryable {
		opts = append(opts, idempotency.WithRetryableCodes(codes.ResourceExhausted))
	}
	if p.maxRuns > 0 {
		opts = append(opts, idempotency.WithMaxReruns(p.maxRuns-1))
	}
	return opts
}

// event is something that happens to the call from outside.
type event interface {
	fmt.Stringer
	// start returns at once. Whatever takes time goes on beside later events.
	start(w *world)
}

type timedEvent struct {
	after time.Duration // since the event before it
	event
}

// call sends the request, with the scenario's one key.
type call struct {
	server int
	// patience, if not zero, is when the caller leaves: by its deadline, or else by cancelling.
	patience time.Duration
	deadline bool
	exits    bool // the server's process ends as soon as it has replied, without Close
}

func (e call) String() string {
	return fmt.Sprintf("call server %d", e.server) + when(e.exits, ", which exits after its reply") +
		when(e.patience > 0, fmt.Sprintf(", and leave after %v%s", e.patience, when(e.deadline, " by a deadline")))
}

func (e call) start(w *world) { w.running.Go(func() { w.call(e) }) }

// crash kills a server. A new one takes its place.
type crash struct{ server int }

func (e crash) String() string { return fmt.Sprintf("crash server %d", e.server) }
func (e crash) start(w *world) { w.server(e.server).kill() }

// outage makes a server's store calls fail for a while.
type outage struct {
	server int
	length time.Duration
	writes failedWrite
	// shard, if not zero, limits it to the records of one of a Cluster's masters.
	shard int
}

const shardCount = 2

// failedWrite is what becomes of a write during an outage.
type failedWrite string

const (
	writesRefused  failedWrite = "are refused"
	writesLost     failedWrite = "are lost"
	writesLand     failedWrite = "land"
	writesLandLate failedWrite = "land late"
)

func (e outage) String() string {
	return fmt.Sprintf("%sthe store fails server %d for %v, and its writes %s",
		when(e.shard > 0, fmt.Sprintf("shard %d of ", e.shard)), e.server, e.length, e.writes)
}
func (e outage) start(w *world) { w.server(e.server).cutOff(e) }

// loss makes the store forget its latest writes, and notice that it has.
type loss struct{ last time.Duration }

func (e loss) String() string { return fmt.Sprintf("the store loses the last %v", e.last) }
func (e loss) start(w *world) {
	w.noteTrouble()
	w.db.lose(e.last)
}

// operator settles each unknown key that the bank can tell the truth about.
type operator struct{}

func (operator) String() string { return "an operator settles what it can" }

func (operator) start(w *world) {
	for _, e := range w.unknownKeys() {
		// Once the store may have forgotten a call's steps, the operator must answer for them too.
		forgotten := time.Since(w.began) > ttl || w.db.lostDuring(period{w.began, time.Now()})
		if verdict, err := w.investigate(e.Call, forgotten); err == nil {
			err = w.console.Settle(context.Background(), e, verdict)
			w.logf("the operator settles %s: %v", functionName(e.Call), err)
		}
	}
}

// handlerName is the name of the outermost function.
const handlerName = "handler"

// functionName needs no path, since each step of a program has a name of its own.
func functionName(c idempotency.Call) string {
	return cmp.Or(c.Step[strings.LastIndex(c.Step, "/")+1:], handlerName)
}
