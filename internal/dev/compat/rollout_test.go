package compat_test

import (
	"bytes"
	"crypto/rand"
	"net/http"
	"strconv"
	"sync"
	"testing"

	"google.golang.org/grpc/codes"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/dev/servers/servertest"
	"github.com/idempotency/idempotency/internal/dev/testpb"
)

// TestRollout runs a server of each release beside one of the working tree, as
// an upgrade or a rollback does.
func TestRollout(t *testing.T) {
	binaries := map[string]string{firstRelease: buildRelease(t, firstRelease), latestRelease: buildRelease(t, latestRelease)}
	today := buildToday(t)
	redis, postgres := servertest.Redis(t), servertest.Postgres(t, "fsync=off")
	for release, old := range binaries {
		t.Run(release+"/cancelled", func(t *testing.T) {
			t.Parallel()
			meetCancelledKeys(t, old, release, redis.Addr)
		})
		for _, store := range []string{"redisstore", "pgstore", "tiered"} {
			for _, encrypt := range []string{"encrypt=false", "encrypt=true"} {
				for direction, order := range map[string][2]string{"upgrade": {old, today}, "rollback": {today, old}} {
					t.Run(release+"/"+store+"/"+encrypt+"/"+direction, func(t *testing.T) {
						t.Parallel()
						f := newFleet(t, "-store", store, "-"+encrypt, "-redis", redis.Addr, "-prefix", rand.Text(),
							"-postgres", servertest.Database(t, postgres))
						rollOut(f, order, release, store != "redisstore")
					})
				}
			}
		}
	}
}

// rollOut starts two servers in turn. Each retries what the other has left, and
// then they take load together.
func rollOut(f fleet, binaries [2]string, release string, hasTransactions bool) {
	vias := transports
	if release == firstRelease {
		vias = []*transport{unary}
	}
	var cases []scenario
	for _, via := range vias {
		cases = append(cases, scenarios(via, release, hasTransactions)...)
	}
	leave := func(writer server) func(reader server) {
		var retries []func(server)
		for _, s := range cases {
			retries = append(retries, leaveKey(f, writer, s))
		}
		for _, via := range vias {
			retries = append(retries, leaveKeysThatRunAgain(f, writer, via)...)
		}
		if release != firstRelease {
			retries = append(retries, leaveCheckouts(f, writer)...)
		}
		return func(reader server) {
			for _, retry := range retries {
				retry(reader)
			}
		}
	}

	// The first server makes the schema and fills it before the second migrates it.
	first := f.start(binaries[0])
	retry := leave(first)
	second := f.start(binaries[1])
	retry(second)
	leave(second)(first)
	load(f, []server{first, second}, cases)
}

// scenario is one way for a handler to end that must never run twice.
type scenario struct {
	via          *transport
	name, ending string
	payload      []byte
	// code is what the handler's own caller gets.
	code int
	// A retry gets the same answer, or OUTCOME_UNKNOWN, or may get either.
	replayed, unknown bool
}

func scenarios(via *transport, release string, hasTransactions bool) []scenario {
	success, declined, doubt := int(codes.OK), int(codes.FailedPrecondition), int(codes.Unknown)
	breakage := []int{int(codes.Unavailable)}
	switch {
	case via.isHTTP:
		success, declined, doubt = http.StatusCreated, http.StatusPaymentRequired, http.StatusInternalServerError
		breakage = []int{http.StatusBadGateway}
	case via == unary:
		breakage = append(breakage, int(codes.DeadlineExceeded), int(codes.Canceled), int(codes.Unknown), int(codes.Internal))
	}
	all := []scenario{
		{via: via, name: "response", ending: "response", payload: []byte("small"), code: success, replayed: true},
		{via: via, name: "compressed", ending: "response", payload: bytes.Repeat([]byte("large "), 10_000), code: success, replayed: true},
		{via: via, name: "declined", ending: strconv.Itoa(declined), code: declined, replayed: true},
		{via: via, name: "unknown", ending: "unknown", code: doubt, unknown: true},
	}
	// These errors leave a key unknown, but the first release stores them as answers.
	for _, code := range breakage {
		ending := strconv.Itoa(code)
		all = append(all, scenario{via: via, name: "error-" + ending, ending: ending, code: code, replayed: release == firstRelease, unknown: true})
	}
	if hasTransactions && via.canComplete {
		all = append(all, scenario{via: via, name: "Complete", ending: "complete", code: success, replayed: true})
	}
	return all
}

func (s scenario) newCall() call {
	req := &testpb.Request{Account: "alice", Payload: s.payload, Labels: map[string]string{"a": "1", "b": "2"}}
	return call{via: s.via, key: s.via.name + "-" + s.name + "-" + rand.Text(), ending: s.ending, req: req}
}

// agree reports whether two callers of one key may get these results.
func (s scenario) agree(a, b result) bool {
	isUnknown := func(r result) bool { return r.reason == idempotency.ReasonOutcomeUnknown }
	if s.unknown && isUnknown(b) {
		return s.replayed || isUnknown(a) && b.code == s.code
	}
	return s.replayed && b.code == s.code && sameAnswer(s.via, a, b)
}

func sameAnswer(via *transport, a, b result) bool {
	return a == b && a.reason == "" && (a.metadata != "") == via.setsMetadata
}

// expect sends c, and reports a result that ok rejects.
func (s server) expect(c call, ok func(result) bool) result {
	s.t.Helper()
	got := s.send(c)
	if !ok(got) {
		s.t.Errorf("for %s, %s gave %v", c.key, s.name, got)
	}
	return got
}

func hasCode(code int) func(result) bool { return func(r result) bool { return r.code == code } }

func hasReason(reason idempotency.RefusalReason) func(result) bool {
	return func(r result) bool { return r.reason == reason }
}

// leaveKey has writer run a scenario, and returns a function that retries it on another server.
func leaveKey(f fleet, writer server, s scenario) func(reader server) {
	c := s.newCall()
	first := writer.expect(c, hasCode(s.code))
	return func(reader server) {
		reader.expect(c.endingWith("response"), func(r result) bool { return s.agree(first, r) })
		c.req = &testpb.Request{Account: "bob", Payload: s.payload, Labels: c.req.Labels}
		reader.expect(c, hasReason(idempotency.ReasonKeyReused))
		f.wantEffects(c.key, 1)
	}
}

// leaveKeysThatRunAgain is leaveKey for a released key, and for one that is unknown under WithRerun.
func leaveKeysThatRunAgain(f fleet, writer server, via *transport) (retries []func(reader server)) {
	runsAs := func(c call, attempt int) func(server) {
		return func(reader server) {
			got := reader.expect(c.endingWith("response"), func(r result) bool { return r.attempt == attempt })
			writer.expect(c.endingWith("response"), func(r result) bool { return sameAnswer(via, got, r) })
			f.wantEffects(c.key, attempt)
		}
	}
	released, notNow := scenario{via: via, name: "released", ending: "release"}.newCall(), int(codes.ResourceExhausted)
	if via.isHTTP {
		notNow = http.StatusTooManyRequests
	}
	writer.expect(released, hasCode(notNow))
	retries = append(retries, runsAs(released, 1))

	if via.canRerun {
		unknown := scenario{via: via, name: "rerun", ending: "unknown"}.newCall()
		unknown.rerun = true
		writer.expect(unknown, hasReason(idempotency.ReasonOutcomeUnknown))
		retries = append(retries, runsAs(unknown, 2))
	}
	return retries
}

// load sends each key to both servers at once, twice to each.
func load(f fleet, pair []server, cases []scenario) {
	const workers, keysEach, duplicates = 8, 25, 4
	var keys sync.Map
	var all sync.WaitGroup
	for worker := range workers {
		all.Go(func() {
			for n := range keysEach {
				s := cases[(worker*keysEach+n)%len(cases)]
				c := s.newCall()
				keys.Store(c.key, nil)
				var callers sync.WaitGroup
				var results [duplicates]result
				for i := range results {
					callers.Go(func() {
						to := pair[(n+i)%len(pair)]
						if i == 0 { // A release races with the others' claims.
							to.send(c.endingWith("release"))
						}
						results[i] = to.send(c)
					})
				}
				callers.Wait()
				for _, got := range results[1:] {
					if !s.agree(results[0], got) && !s.agree(got, results[0]) {
						f.t.Errorf("%s had two answers:\n%v\n%v", c.key, results[0], got)
					}
				}
			}
		})
	}
	all.Wait()

	effects, runsBy := f.effects(), map[string]int{}
	for key := range keys.Range {
		pids := effects[key.(string)]
		if len(pids) != 1 {
			f.t.Fatalf("under load, %s took effect %d times", key, len(pids))
		}
		runsBy[pids[0]]++
	}
	if len(runsBy) != len(pair) {
		f.t.Errorf("one server ran every key: %v", runsBy)
	}
}
