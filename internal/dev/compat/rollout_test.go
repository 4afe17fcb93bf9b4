package compat_test

import (
	"bytes"
	"crypto/rand"
	"path/filepath"
	"slices"
	"strconv"
	"sync"
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/dev/servers/servertest"
	"github.com/idempotency/idempotency/internal/dev/testpb"
)

// TestRollout runs a server of the release beside one of the working tree, as
// an upgrade or a rollback does.
func TestRollout(t *testing.T) {
	old, today := buildServers(t)
	redis, postgres := servertest.Redis(t), servertest.Postgres(t, "fsync=off")
	for _, store := range []string{"redisstore", "pgstore", "tiered"} {
		for _, encrypt := range []string{"encrypt=false", "encrypt=true"} {
			for direction, binaries := range map[string][2]string{"upgrade": {old, today}, "rollback": {today, old}} {
				t.Run(store+"/"+encrypt+"/"+direction, func(t *testing.T) {
					f := fleet{t: t, ledger: filepath.Join(t.TempDir(), "ledger"), flags: []string{
						"-store", store, "-" + encrypt, "-redis", redis.Addr, "-prefix", rand.Text(),
						"-postgres", servertest.Database(t, postgres),
					}}
					cases := scenarios(store != "redisstore")

					// The first server makes the schema and fills it before the second migrates it.
					first := f.start(binaries[0])
					retry := leaveKeys(f, first, cases)
					second := f.start(binaries[1])
					retry(second)
					leaveKeys(f, second, cases)(first)
					load(f, []server{first, second}, cases)
				})
			}
		}
	}
}

// scenario is one way for a handler to end that must never run twice.
type scenario struct {
	name, ending string
	payload      []byte
	// code is what the handler's own caller gets.
	code codes.Code
	// A retry gets the same answer, or OUTCOME_UNKNOWN, or may get either.
	replayed, unknown bool
}

func scenarios(canComplete bool) []scenario {
	failure := func(code codes.Code, unknown bool) scenario {
		return scenario{name: code.String(), ending: strconv.Itoa(int(code)), code: code, replayed: true, unknown: unknown}
	}
	all := []scenario{
		{name: "response", ending: "response", payload: []byte("small"), replayed: true},
		{name: "compressed", ending: "response", payload: bytes.Repeat([]byte("large "), 10_000), replayed: true},
		{name: "unknown", ending: "unknown", code: codes.Unknown, unknown: true},
		failure(codes.FailedPrecondition, false),
	}
	// These may mean that something broke, so a version may leave their key unknown.
	for _, code := range []codes.Code{codes.Unavailable, codes.DeadlineExceeded, codes.Canceled, codes.Unknown, codes.Internal} {
		all = append(all, failure(code, true))
	}
	if canComplete {
		all = append(all, scenario{name: "Complete", ending: "complete", replayed: true})
	}
	return all
}

func (s scenario) newCall() call {
	req := &testpb.Request{Account: "alice", Payload: s.payload, Labels: map[string]string{"a": "1", "b": "2"}}
	return call{testpb.Bank_Charge_FullMethodName, s.name + "-" + rand.Text(), s.ending, req}
}

// agree reports whether two callers of one key may get these results.
func (s scenario) agree(a, b result) bool {
	isUnknown := func(r result) bool { return idempotency.Reason(r.err) == idempotency.ReasonOutcomeUnknown }
	if s.unknown && isUnknown(b) {
		return s.replayed || isUnknown(a)
	}
	return s.replayed && status.Code(b.err) == s.code && sameAnswer(a, b)
}

func sameAnswer(a, b result) bool {
	return proto.Equal(a.resp, b.resp) && proto.Equal(status.Convert(a.err).Proto(), status.Convert(b.err).Proto()) &&
		len(a.header["receipt"]) == 1 && slices.Equal(a.header["receipt"], b.header["receipt"]) &&
		len(a.trailer["receipt-bin"]) == 1 && slices.Equal(a.trailer["receipt-bin"], b.trailer["receipt-bin"])
}

// leaveKeys has writer leave a key in every state, and returns a function that
// retries them on another server.
func leaveKeys(f fleet, writer server, cases []scenario) func(reader server) {
	expect := func(ok bool, s server, c call, got result) {
		f.t.Helper()
		if !ok {
			f.t.Errorf("for %s, left by %s, %s gave %v", c.key, writer.name, s.name, got)
		}
	}
	leave := func(s scenario, method string) (call, result) {
		c := s.newCall()
		c.method = method
		got := writer.send(c)
		expect(status.Code(got.err) == s.code, writer, c, got)
		return c, got
	}
	calls, firsts := make([]call, len(cases)), make([]result, len(cases))
	for i, s := range cases {
		calls[i], firsts[i] = leave(s, testpb.Bank_Charge_FullMethodName)
	}
	released, _ := leave(scenario{name: "released", ending: "release", code: codes.ResourceExhausted}, testpb.Bank_Charge_FullMethodName)
	rerun, _ := leave(scenario{name: "rerun", ending: "unknown", code: codes.Unknown}, testpb.Bank_Refund_FullMethodName)

	return func(reader server) {
		for i, c := range calls {
			got := reader.send(c.endingWith("response"))
			expect(cases[i].agree(firsts[i], got), reader, c, got)
			c.req = &testpb.Request{Account: "bob"}
			got = reader.send(c)
			expect(idempotency.Reason(got.err) == idempotency.ReasonKeyReused, reader, c, got)
			f.wantEffects(c.key, 1)
		}
		// Each of these runs once more. The response's amount is its attempt.
		for c, attempt := range map[call]int{released.endingWith("response"): 1, rerun.endingWith("response"): 2} {
			got := reader.send(c)
			expect(got.resp.Amount == int64(attempt), reader, c, got)
			again := writer.send(c)
			expect(sameAnswer(got, again), writer, c, again)
			f.wantEffects(c.key, attempt)
		}
	}
}

func (f fleet) wantEffects(key string, want int) {
	f.t.Helper()
	if got := len(f.effects()[key]); got != want {
		f.t.Errorf("%s took effect %d times, want %d", key, got, want)
	}
}

// load sends each key to both servers at once, twice to each.
func load(f fleet, pair []server, cases []scenario) {
	const workers, keysEach, duplicates = 8, 25, 4
	var keys sync.Map
	var all sync.WaitGroup
	for worker := range workers {
		all.Go(func() {
			for n := range keysEach {
				s := cases[(worker+n)%len(cases)]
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
