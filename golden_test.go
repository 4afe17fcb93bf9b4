package idempotency_test

import (
	"bytes"
	"encoding/binary"
	"encoding/hex"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/encoding/prototext"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/dev/testpb"
	"github.com/idempotency/idempotency/internal/fingerprint"
	"github.com/idempotency/idempotency/store"
	"github.com/idempotency/idempotency/store/memstore"
)

// Nothing writes the golden files: see testdata/README.md.

func golden[T any](name string) (entries T) {
	decoder := json.NewDecoder(bytes.NewReader(must(os.ReadFile(filepath.Join("testdata", name)))))
	decoder.DisallowUnknownFields()
	return must(entries, decoder.Decode(&entries))
}

func goldenRecords(name string) map[string][]byte {
	records := map[string][]byte{}
	for key, text := range golden[map[string]string](name) {
		records[key] = must(hex.DecodeString(text))
	}
	return records
}

func wantBytes(t *testing.T, what string, got, want []byte) {
	t.Helper()
	wantEqual(t, what, hex.EncodeToString(got), hex.EncodeToString(want))
}

func TestGoldenIdentities(t *testing.T) {
	for _, g := range golden[[]struct {
		Scope, Method, Key, ID string
		Spellings              []string
		Derived                map[string]string
	}]("identities.json") {
		for _, spelling := range append(g.Spellings, g.Key) {
			simulate(t, func(t *testing.T, r *rig) {
				r.scope = idempotency.HeaderScope("x-user-bin")
				a, ctx := r.replica(), metadata.AppendToOutgoingContext(keyed(t.Context(), spelling), "x-user-bin", g.Scope)
				ctx = r.hold(func() result { return a.invoke(ctx, g.Method, usualRequest()) }).ctx
				call, _ := idempotency.FromContext(ctx)
				wantEqual(t, "the identity", []string{call.Key, call.ID}, []string{g.Key, g.ID})
				wantEqual(t, "the record", must(r.store.Get(ctx, store.ID(must(hex.DecodeString(g.ID))))).State, store.Held)
				for step, want := range g.Derived {
					wantEqual(t, "DeriveKey", idempotency.DeriveKey(ctx, step), want)
				}
			})
		}
	}
}

func TestGoldenKeys(t *testing.T) {
	for want, parts := range golden[map[string][]string]("keys.json") {
		wantEqual(t, "KeyWithEmptyParts", idempotency.KeyWithEmptyParts(parts...), want)
		if !slices.Contains(parts, "") {
			wantEqual(t, "Key", idempotency.Key(parts...), want)
		}
	}
}

func TestGoldenFingerprints(t *testing.T) {
	for _, g := range golden[[]struct {
		Request, Sorted, GoOrder string
		Ignore                   []string
	}]("fingerprints.json") {
		req, ignore := &testpb.Request{}, fingerprint.Ignore{}
		must(0, prototext.Unmarshal([]byte(g.Request), req))
		for _, path := range g.Ignore {
			must(0, ignore.Add(req.ProtoReflect().Descriptor(), path))
		}
		sum := must(fingerprint.Of(req, ignore))
		wantEqual(t, g.Request, fmt.Sprintf("%x %x", sum.Sorted, sum.GoOrder), g.Sorted+" "+g.GoOrder)
	}
}

// goldenAnswer is how an entry of answers.json comes about. Its name is its key.
type goldenAnswer struct {
	opts options
	req  *testpb.Request
	do   step
	// readOnly is for bytes that depend on a nonce or on the compressor's release.
	readOnly bool
}

var (
	encrypted     = options{idempotency.WithEncryption(oldSecret)}
	largePayload  = withPayload(bytes.Repeat([]byte("receipt "), 1000))
	nestedOneof   = &testpb.Request{Nested: &testpb.Request{Source: &testpb.Request_Card{Card: "visa"}, Amount: 100}}
	goldenAnswers = map[string]goldenAnswer{
		"response":                 {nil, usualRequest(), failWith(nil), false},
		"metadata":                 {nil, usualRequest(), withMetadata(nil), false},
		"status":                   {nil, usualRequest(), withMetadata(detailedStatus(codes.Aborted).Err()), false},
		"no fingerprint":           {options{idempotency.WithoutFingerprint()}, usualRequest(), failWith(nil), false},
		"two digests":              {nil, nestedOneof, failWith(nil), false},
		"lost":                     {options{idempotency.WithMaxAnswerSize(1)}, usualRequest(), failWith(nil), false},
		"compressed":               {nil, usualRequest(), largePayload, true},
		"encrypted":                {encrypted, usualRequest(), withMetadata(nil), true},
		"compressed and encrypted": {encrypted, usualRequest(), largePayload, true},
	}
)

func TestGoldenAnswers(t *testing.T) {
	records := goldenRecords("answers.json")
	wantEqual(t, "entries", len(records), len(goldenAnswers))
	for key, g := range goldenAnswers {
		t.Run(key, func(t *testing.T) {
			today, past := newRig(t, memstore.New()), newRig(t, memstore.New())
			writer := today.replica(g.opts...)
			today.script(g.do)
			writer.call(chargeMethod, g.req, key)
			if written := today.record(key).Data; g.readOnly {
				wantBytes(t, "the version and flags", written[:2], records[key][:2])
			} else {
				wantBytes(t, "the record", written, records[key])
			}

			past.plant(key, store.Done, records[key])
			past.replica(g.opts...).call(chargeMethod, g.req, key).wantReplayed(key != "lost").wantSameAs(writer.call(chargeMethod, g.req, key))
			past.wantRuns(0)
		})
	}
}

func TestGoldenAnswerWithATypeName(t *testing.T) {
	simulate(t, func(t *testing.T, r *rig) {
		r.servePay(nil, func() any { return &testpb.Request{} }, func(text string) any { return receiptOf(text) })
		a, want := r.replica(), goldenRecords("typed-answers.json")["typed"]
		a.call(payMethod, usualRequest(), "typed").wantFresh(1)
		wantBytes(t, "the record", must(r.store.Get(t.Context(), idOf(payMethod, "typed"))).Data, want)
		a.call(payMethod, usualRequest(), "typed").wantReplay(1)
	})
}

// onGoldenHost puts the golden files' host name in place of this machine's.
func onGoldenHost(key string, claim []byte) []byte {
	body := unsealed(claim)
	return sealed(key, append(body[:len(body)-1-len(must(os.Hostname()))], "\x06host-1"...))
}

func TestGoldenClaims(t *testing.T) {
	for key, record := range goldenRecords("claims.json") {
		g := goldenAnswers[key]
		simulateCase(t, key+" is written", func(t *testing.T, r *rig) {
			a := r.replica(g.opts...)
			r.hold(func() result { return a.call(chargeMethod, g.req, key) })
			wantBytes(t, "the record", onGoldenHost(key, r.record(key).Data), record)
		})
		simulateCase(t, key+" is read", func(t *testing.T, r *rig) {
			a := r.replica()
			r.plant(key, store.Held, record)
			e := a.inspect(key, idempotency.StateUnknown)
			wantEqual(t, "the claim", fmt.Sprintln(e.Scope, e.Method, e.Key, e.Attempt, e.Host, e.Started.UTC().Format(time.RFC3339)),
				fmt.Sprintln("shared", chargeMethod, key, 1, "host-1", "2000-01-01T00:00:00Z"))
			a.call(chargeMethod, g.req, key).wantRefusal(idempotency.ReasonOutcomeUnknown)
			r.wantRuns(0)
		})
	}
}

func TestGoldenRedisLayout(t *testing.T) {
	g := golden[struct{ Key, Held, Released, Done string }]("redis.json")
	const key, versionEnd, headerEnd = "response", 25, 34
	r := onRedis(t)
	a := r.replica(slowStore, idempotency.WithLease(time.Hour))
	value := func() []byte { return []byte(must(r.do("GET", g.Key).Text())) }
	// A version is random, and a claim's data is pinned above.
	wantHeader := func(what, text string) {
		got, want, version := value(), must(hex.DecodeString(text)), r.record(key).Version
		copy(want[1:versionEnd], binary.BigEndian.AppendUint64(version.Owner[:], version.Rev))
		wantBytes(t, what, got, append(want[:headerEnd], r.record(key).Data...))
	}

	call := a.begin(key)
	wantHeader("a claim", g.Held)
	call.finish(errNotTried)
	wantHeader("a release", g.Released)
	r.runs.Store(0)
	a.charge(key).wantFresh(1)
	wantEqual(t, "an answer", hex.EncodeToString(value()), g.Done)

	large := bytes.Repeat([]byte{1}, 1<<20)
	r.plant("large", store.Done, large)
	wantEqual(t, "a large answer is in a hash", must(r.do("HGET", redisKey("large"), "v").Text()) == "D"+string(large), true)

	set := func(text string) { r.do("SET", g.Key, must(hex.DecodeString(text)), "EX", 600) }
	set(g.Held)
	a.charge(key).wantRefusal(idempotency.ReasonOutcomeUnknown)
	set(g.Done)
	a.charge(key).wantReplay(1)
	set(g.Released)
	a.charge(key).wantFresh(2)
}
