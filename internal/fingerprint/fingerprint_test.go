package fingerprint_test

import (
	"errors"
	"strings"
	"testing"

	"google.golang.org/protobuf/encoding/prototext"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/anypb"

	"github.com/idempotency/idempotency/internal/dev/testpb"
	"github.com/idempotency/idempotency/internal/fingerprint"
)

func parse(text string) *testpb.Request {
	req := &testpb.Request{}
	must(0, prototext.Unmarshal([]byte(text), req))
	return req
}

func withUnknown(text, wire string) *testpb.Request {
	req := parse(text)
	req.ProtoReflect().SetUnknown([]byte(wire))
	return req
}

func TestNearMisses(t *testing.T) {
	requests := []*testpb.Request{
		withUnknown(``, "\xf8\x07\x01"), withUnknown(``, "\xf8\x07\x01\xf8\x07\x02"), withUnknown(``, "\xf8\x07\x02\xf8\x07\x01"),
		// Groups under the numbers of a map and a message are unknown fields.
		withUnknown(`labels {key: "a" value: "1"}`, "\x3b\x0a\x01b\x12\x012\x3c"),
		withUnknown(``, "\x6b\x6a\x01\xff\x6c"),
	}
	for _, text := range []string{
		``, `rate: 0`, `rate: -0`, `card: ""`, `parent {}`, `nested {}`, `items {}`, `items {} items {}`, `extra {}`,
		`account: "ab"`, `account: "a" note: "b"`, `note: "ab"`, `numbers: [1, 2]`, `numbers: [2, 1]`,
		`items {amount: 1} items {amount: 2}`, `items {amount: 2} items {amount: 1}`,
		`labels {key: "a" value: "1"} labels {key: "b" value: "2"}`, `labels {key: "a" value: "2"} labels {key: "b" value: "1"}`,
		`payload: "\x08\x01\x10\x02"`, `payload: "\x10\x02\x08\x01"`,
		`extra {type_url: "/not.Linked"}`, `extra {type_url: "/not.Either"}`,
		`extra {type_url: "/not.Linked" value: "\xff"}`, `extra {type_url: "/not.Linked" value: "\xfe"}`,
		`extra {type_url: "/idempotency.test.Request" value: "\xff"}`, `extra {type_url: "/idempotency.test.Request" value: "\xfe"}`,
	} {
		requests = append(requests, parse(text))
	}
	for i, x := range requests {
		for j, y := range requests {
			if got := sumOf(x).Matches(sumOf(y)); got != (i == j) {
				t.Errorf("{%v} matches {%v}: %v", x, y, got)
			}
		}
		if !sumOf(x).Matches(fingerprint.Sum{}) || !(fingerprint.Sum{}).Matches(sumOf(x)) {
			t.Errorf("{%v} does not match the zero Sum", x)
		}
	}
}

func TestFieldsOfAnUnknownAnyMayComeInAnyOrder(t *testing.T) {
	sorted := parse(`extra {type_url: "a/not.Linked" value: "\x08\x01\x10\x02"}`)
	if !sumOf(sorted).Matches(sumOf(parse(`extra {type_url: "b/not.Linked" value: "\x10\x02\x08\x01"}`))) {
		t.Error("the fingerprints differ")
	}
}

func TestEverySpellingOfAnAnyHasOneFingerprint(t *testing.T) {
	const url, value = "\x0a\x1etype.googleapis.com/not.Linked", "\x12\x02\x08\x01"
	sum := func(wire string) fingerprint.Digest {
		return sumOf(&testpb.Request{Extra: spelled(wire)}).Sorted
	}
	for name, wire := range map[string]string{
		"reversed":       value + url,
		"padded length":  url + "\x12\x82\x00\x08\x01",
		"repeated value": url + "\x12\x00" + value,
		"other prefix":   "\x0a\x1etype.googleapis.org/not.Linked" + value,
	} {
		if sum(wire) != sum(url+value) {
			t.Errorf("%s: the fingerprints differ", name)
		}
	}
}

// spelled returns an Any that is marshalled as wire.
func spelled(wire string) *anypb.Any {
	a := &anypb.Any{}
	a.ProtoReflect().SetUnknown([]byte(wire))
	return a
}

// A build cannot put in order what is inside a field that it lacks. The same
// request then looks different to two builds, and its retry is refused.
func TestLimitsErrTowardsADifference(t *testing.T) {
	old := olderRequest([]string{"nested"}, true)
	for name, text := range map[string]string{
		"an Any":                      `nested {extra {type_url: "types.example/not.Linked"}}`,
		"a oneof, beside another one": `items {card: "a" nested {card: "b" amount: 1}}`,
	} {
		if req := parse(text); sumOf(req).Matches(sumOf(received(old, req))) {
			t.Errorf("%s: the builds now agree, so the documented limit is out of date", name)
		}
	}
}

func TestDepthLimit(t *testing.T) {
	for name, tc := range map[string]struct {
		wrap    func(*testpb.Request) *testpb.Request
		deepest int
	}{
		"messages": {func(req *testpb.Request) *testpb.Request { return &testpb.Request{Nested: req} }, 100},
		"maps": {func(req *testpb.Request) *testpb.Request {
			return &testpb.Request{Parts: map[int32]*testpb.Request{0: req}}
		}, 50},
		"Any": {func(req *testpb.Request) *testpb.Request { return &testpb.Request{Extra: must(anypb.New(req))} }, 11},
	} {
		req := &testpb.Request{Amount: 1}
		for range tc.deepest {
			req = tc.wrap(req)
		}
		if _, err := fingerprint.Of(req, nil); err != nil {
			t.Errorf("%s at the limit: %v", name, err)
		}
		if _, err := fingerprint.Of(tc.wrap(req), nil); !errors.Is(err, fingerprint.ErrTooDeep) {
			t.Errorf("%s over the limit: %v", name, err)
		}
	}
}

func TestRequestIsLeftAsItWas(t *testing.T) {
	req := parse(`note: "a" nested {note: "b"} extra {type_url: "x/not.Linked" value: "\x10\x02\x08\x01"}`)
	before := proto.Clone(req)
	sumOf(req, "note", "nested.note")
	if !proto.Equal(req, before) {
		t.Errorf("the request became %v", req)
	}
}

func TestIgnore(t *testing.T) {
	for _, paths := range [][]string{{"nested", "nested.note"}, {"nested.note", "nested"}} {
		if stored(sumOf(parse(`nested {amount: 1}`), paths...)) != stored(sumOf(parse(``))) {
			t.Errorf("%q does not leave out the whole field", paths)
		}
	}
	if sumOf(parse(`parent {note: "a"}`), "parent.note").Matches(sumOf(parse(``))) {
		t.Error("the choice of a oneof is lost with the fields inside it")
	}
	for path, want := range map[string]string{
		"": "no field", "nested.": "no field", "nested.nope": `no field "nope"`,
		"amount.x": "inside", "parts.note": "inside", "extra.value": "inside",
	} {
		ignore := fingerprint.Ignore{}
		if err := ignore.Add(requestType, path); err == nil || !strings.Contains(err.Error(), want) || len(ignore) > 0 {
			t.Errorf("Add(%q) = %v, and left %v", path, err, ignore)
		}
	}
}
