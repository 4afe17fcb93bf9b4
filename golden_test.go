package idempotency_test

import (
	"bytes"
	"cmp"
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
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/encoding/prototext"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/dev/rig"
	"github.com/idempotency/idempotency/internal/dev/testpb"
	"github.com/idempotency/idempotency/internal/fingerprint"
	"github.com/idempotency/idempotency/store"
	"github.com/idempotency/idempotency/store/memstore"
)

// Nothing writes the golden files: see testdata/README.md.

func golden[T any](name string) (entries T) {
	decoder := json.NewDecoder(bytes.NewReader(rig.Must(os.ReadFile(filepath.Join("testdata", name)))))
	decoder.DisallowUnknownFields()
	return rig.Must(entries, decoder.Decode(&entries))
}

func goldenRecords(name string) map[string][]byte {
	records := map[string][]byte{}
	for key, text := range golden[map[string]string](name) {
		records[key] = rig.Must(hex.DecodeString(text))
	}
	return records
}

func wantBytes(t *testing.T, what string, got, want []byte) {
	t.Helper()
	rig.WantEqual(t, what, hex.EncodeToString(got), hex.EncodeToString(want))
}

func TestGoldenIdentities(t *testing.T) {
	for _, g := range golden[[]struct {
		Scope, Method, Key, ID string
		Spellings              []string
		Derived                map[string]string
	}]("identities.json") {
		for _, spelling := range append(g.Spellings, g.Key) {
			rig.Simulate(t, func(t *testing.T, r *rig.Service) {
				r.Scope = idempotency.HeaderScope("x-user-bin")
				a, ctx := r.Replica(), metadata.AppendToOutgoingContext(rig.WithKeys(t.Context(), spelling), "x-user-bin", g.Scope)
				ctx = r.Hold(func() rig.Result { return a.Invoke(ctx, g.Method, rig.UsualRequest()) }).Ctx
				call, _ := idempotency.FromContext(ctx)
				rig.WantEqual(t, "the identity", []string{call.Key, call.ID}, []string{g.Key, g.ID})
				rig.WantEqual(t, "the record", rig.Must(r.Store.Get(ctx, store.ID(rig.Must(hex.DecodeString(g.ID))))).State, store.Held)
				for step, want := range g.Derived {
					rig.WantEqual(t, "DeriveKey", idempotency.DeriveKey(ctx, step), want)
				}
			})
		}
	}
}

func TestGoldenKeys(t *testing.T) {
	for want, parts := range golden[map[string][]string]("keys.json") {
		rig.WantEqual(t, "KeyWithEmptyParts", idempotency.KeyWithEmptyParts(parts...), want)
		if !slices.Contains(parts, "") {
			rig.WantEqual(t, "Key", idempotency.Key(parts...), want)
		}
	}
}

func TestGoldenFingerprints(t *testing.T) {
	for _, g := range golden[[]struct {
		Request, Sorted, GoOrder string
		Ignore                   []string
	}]("fingerprints.json") {
		req, ignore := &testpb.Request{}, fingerprint.Ignore{}
		rig.Must(0, prototext.Unmarshal([]byte(g.Request), req))
		for _, path := range g.Ignore {
			rig.Must(0, ignore.Add(req.ProtoReflect().Descriptor(), path))
		}
		sum := rig.Must(fingerprint.Of(req, ignore))
		rig.WantEqual(t, g.Request, fmt.Sprintf("%x %x", sum.Sorted, sum.GoOrder), g.Sorted+" "+g.GoOrder)
	}
}

// goldenAnswer is how an entry of answers.json comes about. Its name is its key.
type goldenAnswer struct {
	opts rig.Options
	req  *testpb.Request
	do   rig.Action
	// readOnly is for bytes that depend on a nonce or on the compressor's release.
	readOnly bool
}

var (
	largePayload  = rig.WithPayload(bytes.Repeat([]byte("receipt "), 1000))
	nestedOneof   = &testpb.Request{Nested: &testpb.Request{Source: &testpb.Request_Card{Card: "visa"}, Amount: 100}}
	goldenAnswers = map[string]goldenAnswer{
		"response":                 {nil, rig.UsualRequest(), rig.FailWith(nil), false},
		"metadata":                 {nil, rig.UsualRequest(), rig.WithMetadata(nil), false},
		"status":                   {nil, rig.UsualRequest(), rig.WithMetadata(rig.DetailedStatus(codes.Aborted).Err()), false},
		"no fingerprint":           {rig.Options{idempotency.WithoutFingerprint()}, rig.UsualRequest(), rig.FailWith(nil), false},
		"two digests":              {nil, nestedOneof, rig.FailWith(nil), false},
		"lost":                     {rig.Options{idempotency.WithMaxAnswerSize(1)}, rig.UsualRequest(), rig.FailWith(nil), false},
		"compressed":               {nil, rig.UsualRequest(), largePayload, true},
		"encrypted":                {rig.Encrypted, rig.UsualRequest(), rig.WithMetadata(nil), true},
		"compressed and encrypted": {rig.Encrypted, rig.UsualRequest(), largePayload, true},
	}
)

func TestGoldenAnswers(t *testing.T) {
	records := goldenRecords("answers.json")
	rig.WantEqual(t, "entries", len(records), len(goldenAnswers))
	for key, g := range goldenAnswers {
		t.Run(key, func(t *testing.T) {
			today, past := rig.NewService(t, memstore.New()), rig.NewService(t, memstore.New())
			writer := today.Replica(g.opts...)
			today.Script(g.do)
			writer.Call(rig.ChargeMethod, g.req, key)
			if written := today.Record(key).Data; g.readOnly {
				wantBytes(t, "the version and flags", written[:2], records[key][:2])
			} else {
				wantBytes(t, "the record", written, records[key])
			}

			past.Plant(key, store.Done, records[key])
			past.Replica(g.opts...).Call(rig.ChargeMethod, g.req, key).WantReplayed(key != "lost").WantSameAs(writer.Call(rig.ChargeMethod, g.req, key))
			past.WantRuns(0)
		})
	}
}

func TestGoldenAnswerWithATypeName(t *testing.T) {
	rig.Simulate(t, func(t *testing.T, r *rig.Service) {
		r.ServePay(nil, func() any { return &testpb.Request{} }, func(text string) any { return rig.ReceiptOf(text) })
		a, want := r.Replica(), goldenRecords("typed-answers.json")["typed"]
		a.Call(rig.PayMethod, rig.UsualRequest(), "typed").WantFresh(1)
		wantBytes(t, "the record", rig.Must(r.Store.Get(t.Context(), rig.IDOf(rig.PayMethod, "typed"))).Data, want)
		a.Call(rig.PayMethod, rig.UsualRequest(), "typed").WantReplay(1)
	})
}

func TestGoldenStreams(t *testing.T) {
	for key, ending := range map[string]error{"stream": nil, "stream and status": status.Error(codes.NotFound, "no more")} {
		rig.SimulateCase(t, key, func(t *testing.T, r *rig.Service) {
			r.ServeFeed(func(run int64, out rig.Feed) error { return cmp.Or(rig.TwoRows(run, out), ending) })
			a := r.Replica(rig.GuardWatch(), idempotency.WithSaveBeforeReply())
			a.Watch(key)
			wantBytes(t, "the record", rig.Must(r.Store.Get(t.Context(), rig.IDOf(rig.WatchMethod, key))).Data, goldenRecords("streams.json")[key])
			a.Watch(key).WantRows(1, 2).WantCode(status.Code(ending))
		})
	}
}

// onGoldenHost puts the golden files' host name in place of this machine's.
func onGoldenHost(key string, claim []byte) []byte {
	body := rig.StripChecksum(claim)
	return rig.AddChecksum(key, append(body[:len(body)-1-len(rig.Must(os.Hostname()))], "\x06host-1"...))
}

func TestGoldenClaims(t *testing.T) {
	for key, record := range goldenRecords("claims.json") {
		g := goldenAnswers[key]
		rig.SimulateCase(t, key+" is written", func(t *testing.T, r *rig.Service) {
			a := r.Replica(g.opts...)
			r.Hold(func() rig.Result { return a.Call(rig.ChargeMethod, g.req, key) })
			wantBytes(t, "the record", onGoldenHost(key, r.Record(key).Data), record)
		})
		rig.SimulateCase(t, key+" is read", func(t *testing.T, r *rig.Service) {
			a := r.Replica()
			r.Plant(key, store.Held, record)
			e := a.Inspect(key, idempotency.StateUnknown)
			rig.WantEqual(t, "the claim", fmt.Sprintln(e.Scope, e.Method, e.Key, e.Attempt, e.Host, e.Started.UTC().Format(time.RFC3339)),
				fmt.Sprintln("shared", rig.ChargeMethod, key, 1, "host-1", "2000-01-01T00:00:00Z"))
			a.Call(rig.ChargeMethod, g.req, key).WantRefusal(idempotency.ReasonOutcomeUnknown)
			r.WantRuns(0)
		})
	}
}

func TestGoldenRedisLayout(t *testing.T) {
	g := golden[struct{ Key, Held, Released, Done string }]("redis.json")
	const key, versionEnd, headerEnd = "response", 25, 34
	r := rig.OnRedis(t)
	a := r.Replica(rig.SlowStore, idempotency.WithLease(time.Hour), idempotency.WithUnknownTTL(24*time.Hour))
	value := func() []byte { return []byte(rig.Must(r.Do("GET", g.Key).Text())) }
	// A version is random, and a claim's data is pinned above.
	wantHeader := func(what, text string) {
		got, want, version := value(), rig.Must(hex.DecodeString(text)), r.Record(key).Version
		copy(want[1:versionEnd], binary.BigEndian.AppendUint64(version.Owner[:], version.Rev))
		wantBytes(t, what, got, append(want[:headerEnd], r.Record(key).Data...))
	}

	call := a.Begin(key)
	wantHeader("a claim", g.Held)
	call.Finish(rig.ErrNotTried)
	wantHeader("a release", g.Released)
	r.Runs.Store(0)
	a.Charge(key).WantFresh(1)
	rig.WantEqual(t, "an answer", hex.EncodeToString(value()), g.Done)

	large := bytes.Repeat([]byte{1}, 1<<20)
	r.Plant("large", store.Done, large)
	rig.WantEqual(t, "a large answer is in a hash", rig.Must(r.Do("HGET", rig.RedisKey("large"), "v").Text()) == "D"+string(large), true)

	set := func(text string) { r.Do("SET", g.Key, rig.Must(hex.DecodeString(text)), "EX", 600) }
	set(g.Held)
	a.Charge(key).WantRefusal(idempotency.ReasonOutcomeUnknown)
	set(g.Done)
	a.Charge(key).WantReplay(1)
	set(g.Released)
	a.Charge(key).WantFresh(2)
}
