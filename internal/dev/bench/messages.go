package main

import (
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"

	"google.golang.org/protobuf/proto"

	"github.com/idempotency/idempotency/internal/dev/testpb"
)

var (
	// usualRequest is 100 bytes on the wire, and usualResponse 200.
	usualRequest = &testpb.Request{
		Account: "acct_8f14e45fceea167a5a36", Amount: 12_500,
		Note: "Order 2291: two return tickets, seats 14A and 14B, with checked bags",
	}
	usualResponse = &testpb.Response{Receipt: "rcpt_c9f0f895fb98ab9159f5", Amount: 12_500, Payload: noise(167)}
)

func noise(n int) []byte {
	b := make([]byte, n)
	_, _ = rand.NewChaCha8([32]byte{}).Read(b) // never fails
	return b
}

// binaryResponse is size bytes that do not compress.
func binaryResponse(size int) *testpb.Response {
	r := &testpb.Response{Payload: noise(size)}
	r.Payload = r.Payload[:size-(proto.Size(r)-size)]
	return r
}

// prose is the lines of Newton's Opticks, which comes with Go: English that
// nobody chose for how well it compresses.
var prose = sync.OnceValue(func() []string {
	root := strings.TrimSpace(string(must(exec.Command("go", "env", "GOROOT").Output())))
	text := must(os.ReadFile(filepath.Join(root, "src", "testdata", "Isaac.Newton-Opticks.txt")))
	return strings.FieldsFunc(string(text), func(r rune) bool { return r == '\n' })
})

// textResponse is just under size bytes of text fields.
func textResponse(size int) *testpb.Response {
	r, lines := &testpb.Response{}, prose()
	for i := len(lines) / 3; ; i++ {
		line := lines[i%len(lines)]
		if size -= len(line) + 2; size < 0 {
			return r
		}
		r.Lines = append(r.Lines, line)
	}
}

func flatRequest(size int) *testpb.Request {
	return &testpb.Request{Account: "acct", Payload: noise(size)}
}

// nestedRequest has n items, each three levels deep.
func nestedRequest(n int) *testpb.Request {
	r := &testpb.Request{Account: "acct"}
	for i := range n {
		r.Items = append(r.Items, &testpb.Request{Amount: int64(i), Nested: &testpb.Request{Note: "line", Nested: usualRequest}})
	}
	return r
}
