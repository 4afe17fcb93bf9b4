package idempotency_test

import (
	"context"
	"flag"
	"regexp"
	"strings"
	"testing"

	"google.golang.org/grpc/status"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/dev/rig"
	"github.com/idempotency/idempotency/store"
)

// Property tests are seeded; -rapid.seed and -rapid.checks explore further.
func init() {
	rig.Must(0, flag.Set("rapid.seed", "1"))
	rig.Must(0, flag.Set("rapid.nofailfile", "true"))
}

// fixedStore holds one record under every ID, and never changes it.
type fixedStore struct {
	store.Store
	record store.Record
}

func (s *fixedStore) Get(context.Context, store.ID) (store.Record, error) { return s.record, nil }

func (s *fixedStore) Put(context.Context, store.ID, store.Version, store.Record) (store.Record, error) {
	return s.record, nil
}

func FuzzRecord(f *testing.F) {
	const key = "encrypted" // so that one seed decrypts
	for name, isClaim := range map[string]bool{"answers.json": false, "typed-answers.json": false, "streams.json": false, "claims.json": true} {
		for _, record := range goldenRecords(name) {
			f.Add(record, isClaim, false)
			f.Add(rig.StripChecksum(record), isClaim, true)
		}
	}
	st := &fixedStore{}
	g := rig.NewGuard(st, idempotency.WithEncryption(rig.OldSecret))
	f.Fuzz(func(t *testing.T, data []byte, isClaim, addChecksum bool) {
		if addChecksum {
			data = rig.AddChecksum(key, data)
		}
		if st.record = (store.Record{State: store.Done, Data: data}); isClaim {
			st.record.State, st.record.Version.Rev = store.Held, 1
		}
		resp, err := rig.CallDirectly(t.Context(), g, key, rig.UsualRequest(), func(context.Context, any) (any, error) {
			t.Error("the handler ran")
			return nil, nil
		})
		if _, isStatus := status.FromError(err); !isStatus || (resp == nil) == (err == nil) {
			t.Fatalf("the call ended with %v, %v", resp, err)
		}
		e, reason := rig.Must(g.Inspect(t.Context(), "shared", rig.ChargeMethod, key)), idempotency.Reason(err)
		if e.Lost != nil && reason != idempotency.ReasonResultLost && reason != idempotency.ReasonKeyReused {
			t.Fatalf("the record cannot be read (%v), yet the call got %v, %v", e.Lost, resp, err)
		}
	})
}

func FuzzKey(f *testing.F) {
	for _, seed := range []string{"", "k", ` "a\"b\\" `, `"\`, "é", strings.ToUpper(rig.SomeUUID), "urn:uuid:" + rig.SomeUUID, strings.Repeat("x", 255)} {
		f.Add(seed)
	}
	parse, escape := keyParser(f.Context()), strings.NewReplacer(`\`, `\\`, `"`, `\"`)
	printable := regexp.MustCompile(`^[ -~]{1,255}$`)
	f.Fuzz(func(t *testing.T, value string) {
		key, trimmed := parse(value), strings.TrimSpace(value)
		if printable.MatchString(trimmed) && trimmed[0] != '"' && !strings.EqualFold(key, trimmed) {
			t.Fatalf("the plain key %q became %q", value, key)
		}
		if key != "" && (!printable.MatchString(key) || parse(` "`+escape.Replace(key)+`" `) != key) {
			t.Fatalf("%q became %q, which is malformed or changes in quotes", value, key)
		}
		if built := idempotency.KeyWithEmptyParts("order", value); parse(built) != built {
			t.Fatalf("Key made %q, which the server reads as %q", built, parse(built))
		}
	})
}
