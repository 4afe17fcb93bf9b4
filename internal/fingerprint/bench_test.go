package fingerprint_test

import (
	"strings"
	"testing"

	"google.golang.org/protobuf/proto"

	"github.com/idempotency/idempotency/internal/dev/testpb"
)

func benchmarkRequests(b *testing.B, run func(b *testing.B, req *testpb.Request)) {
	flat := &testpb.Request{Account: "acct_8f14e45fceea167a5a36", Amount: 12_500, Note: strings.Repeat("n", 68)}
	items, nested := &testpb.Request{Account: "acct"}, &testpb.Request{Account: "acct"}
	for i := range int64(10) {
		items.Items = append(items.Items, &testpb.Request{Amount: i + 1, Note: "line"})
		nested.Items = append(nested.Items, &testpb.Request{Amount: i + 1, Nested: &testpb.Request{Note: "line", Nested: flat}})
	}
	b.Run("flat", func(b *testing.B) { run(b, flat) })
	b.Run("10 items", func(b *testing.B) { run(b, items) })
	b.Run("10 nested items", func(b *testing.B) { run(b, nested) })
}

func BenchmarkOf(b *testing.B) {
	benchmarkRequests(b, func(b *testing.B, req *testpb.Request) {
		for b.Loop() {
			sumOf(req)
		}
	})
}

func BenchmarkMismatch(b *testing.B) {
	benchmarkRequests(b, func(b *testing.B, req *testpb.Request) {
		other := proto.CloneOf(req)
		other.Account = "another"
		sum, first := sumOf(req), stored(sumOf(other))
		for b.Loop() {
			if sum.Matches(first) {
				b.Fatal("different requests match")
			}
		}
	})
}
