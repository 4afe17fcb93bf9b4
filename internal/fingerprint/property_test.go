package fingerprint_test

import (
	"errors"
	"testing"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/dynamicpb"
	"google.golang.org/protobuf/types/known/timestamppb"
	"pgregory.net/rapid"

	"github.com/idempotency/idempotency/internal/dev/testpb"
	"github.com/idempotency/idempotency/internal/fingerprint"
)

var anyRequest = rapid.Custom(shape{depth: 2}.draw)

func TestEverySpellingHasOneFingerprint(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		req := anyRequest.Draw(t, "request")
		want, wire := stored(sumOf(req)), respell(t, req.ProtoReflect())
		for _, again := range []proto.Message{&testpb.Request{}, dynamicpb.NewMessage(requestType)} {
			must(0, proto.Unmarshal(wire, again))
			if got := stored(sumOf(again)); got != want {
				t.Fatalf("as a %T it is %v, want %v", again, got, want)
			}
		}
	})
}

func TestOldAndNewBuildsAgree(t *testing.T) {
	fields := rapid.SliceOf(rapid.SampledFrom([]string{"account", "parent", "amount", "note", "items", "numbers", "sent_at", "nested"}))
	for name, everywhere := range map[string]bool{"new fields in the request": false, "new fields at any depth": true} {
		t.Run(name, func(t *testing.T) {
			rapid.Check(t, func(t *rapid.T) {
				lacks := fields.Draw(t, "lacks")
				// TestLimitsErrTowardsADifference has what is left out here.
				req := shape{depth: 2, hidden: lacks, inHidden: &shape{noMaps: true, noOnes: everywhere}}.draw(t)
				old, current := sumOf(received(olderRequest(lacks, everywhere), req)), sumOf(req)
				if !old.Matches(current) || !current.Matches(old) {
					t.Fatalf("the builds disagree about %v", req)
				}
			})
		})
	}
}

// changeSomewhere gives one field, at any depth, the value that it has in other.
func changeSomewhere(t *rapid.T, req, other *testpb.Request) {
	children := append([]*testpb.Request{req.GetNested(), req.GetParent(), req.GetParts()[0]}, req.GetItems()...)
	if child := rapid.SampledFrom(children).Draw(t, "child"); child != nil {
		changeSomewhere(t, child, other)
		return
	}
	fd := requestType.Fields().Get(rapid.IntRange(0, requestType.Fields().Len()-1).Draw(t, "field"))
	req.ProtoReflect().Clear(fd)
	if other.ProtoReflect().Has(fd) {
		req.ProtoReflect().Set(fd, other.ProtoReflect().Get(fd))
	}
}

func TestDifferentRequestsDiffer(t *testing.T) {
	old := olderRequest([]string{"note", "items", "nested"}, true)
	rapid.Check(t, func(t *rapid.T) {
		req := anyRequest.Draw(t, "request")
		changed := proto.CloneOf(req)
		changeSomewhere(t, changed, anyRequest.Draw(t, "other"))
		equal := proto.Equal(req, changed)
		if sumOf(req).Matches(sumOf(changed)) != equal || !equal && sumOf(req).Matches(sumOf(received(old, changed))) {
			t.Fatalf("equal is %v, and the fingerprints say otherwise:\n%v\n%v", equal, req, changed)
		}
	})
}

func TestIgnoredFieldsAndNoOthersAreLeftOut(t *testing.T) {
	paths := []string{"sentAt", "labels", "items.note", "nested.amount", "nested.items.sent_at.seconds"}
	rewrite := func(req *testpb.Request, n int64) *testpb.Request {
		req = proto.CloneOf(req)
		req.SentAt, req.Labels = &timestamppb.Timestamp{Seconds: n}, map[string]string{"n": string(rune('a' + n))}
		for _, item := range req.GetItems() {
			item.Note = req.Labels["n"]
		}
		if req.Nested == nil {
			req.Nested = &testpb.Request{}
		}
		req.Nested.Amount = n
		for _, item := range req.Nested.GetItems() {
			item.SentAt = req.SentAt
		}
		return req
	}
	rapid.Check(t, func(t *rapid.T) {
		req := anyRequest.Draw(t, "request")
		if stored(sumOf(req, paths...)) != stored(sumOf(rewrite(req, 7), paths...)) {
			t.Fatalf("an ignored field counts in %v", req)
		}
		changed := proto.CloneOf(req)
		changeSomewhere(t, changed, anyRequest.Draw(t, "other"))
		if sumOf(req, paths...).Matches(sumOf(changed, paths...)) != proto.Equal(rewrite(req, 0), rewrite(changed, 0)) {
			t.Fatalf("the wrong fields count:\n%v\n%v", req, changed)
		}
	})
}

// FuzzFingerprint takes two requests as they arrive on the wire.
func FuzzFingerprint(f *testing.F) {
	for seed := range 8 {
		f.Add(must(proto.Marshal(anyRequest.Example(seed))), must(proto.Marshal(anyRequest.Example(seed/2))))
	}
	f.Fuzz(func(t *testing.T, first, second []byte) {
		var x, y testpb.Request
		if proto.Unmarshal(first, &x) != nil || proto.Unmarshal(second, &y) != nil {
			return
		}
		sumX, errX := fingerprint.Of(&x, nil)
		sumY, errY := fingerprint.Of(&y, nil)
		if err := errors.Join(errX, errY); errors.Is(err, fingerprint.ErrTooDeep) {
			return
		} else if err != nil {
			t.Fatalf("a request that gRPC accepts has no fingerprint: %v", err)
		}
		if again := sumOf(proto.Clone(&x)); stored(again) != stored(sumX) {
			t.Fatalf("a copy of %v has another fingerprint", &x)
		}
		withoutAny(x.ProtoReflect())
		if sumX.Matches(sumY) {
			withoutAny(y.ProtoReflect())
			if !proto.Equal(&x, &y) {
				t.Fatalf("one fingerprint for %v and %v", &x, &y)
			}
		}
	})
}

// withoutAny drops each Any and all unknown fields, which have many spellings.
func withoutAny(m protoreflect.Message) {
	m.SetUnknown(nil)
	for fd, v := range m.Range {
		switch {
		case fd.Name() == "extra":
			m.Clear(fd)
		case fd.Name() == "parts":
			for _, part := range v.Map().Range {
				withoutAny(part.Message())
			}
		case fd.Name() == "items":
			for i := range v.List().Len() {
				withoutAny(v.List().Get(i).Message())
			}
		case fd.Message() != nil && !fd.IsMap():
			withoutAny(v.Message())
		}
	}
}
