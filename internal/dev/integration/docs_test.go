package integration

import (
	"os"
	"regexp"
	"strings"
	"testing"
)

func read(t *testing.T, path string) string {
	t.Helper()
	text, err := os.ReadFile(path)
	check(t, err)
	return string(text)
}

func TestDocsShowTheCodeThatRuns(t *testing.T) {
	for _, tc := range []struct{ page, snippet, file string }{
		{"commit.md", "(?m)^\\|.*sqlx.*\\| `(.+)` \\|$", "sql_test.go"},
		{"commit.md", "(?m)^\\| GORM.*\\| `(.+)` \\|$", "sql_test.go"},
		{"http.md", "(?m)^\\| \\w+ \\| `(server.+?)` \\|", "routing_test.go"},
		{"http.md", "(?s)```go\n(e.POST.+?)```", "routing_test.go"},
		{"http.md", "(?s)```go\n((?:func|type) .+?)```", "recipes_test.go"},
		{"queues.md", "(?s)```go\n(.+?)```", "consumer_test.go"},
	} {
		snippets := regexp.MustCompile(tc.snippet).FindAllStringSubmatch(read(t, "../../../docs/"+tc.page), -1)
		if len(snippets) == 0 {
			t.Errorf("nothing in %s matches %q", tc.page, tc.snippet)
		}
		for _, snippet := range snippets {
			if !strings.Contains(strings.ReplaceAll(read(t, tc.file), "\t", ""), strings.ReplaceAll(snippet[1], "\t", "")) {
				t.Errorf("%s has code that %s lacks:\n%s", tc.page, tc.file, snippet[1])
			}
		}
	}
}

func TestConsumerNeedsNoGRPC(t *testing.T) {
	wantEqual(t, "the consumer imports gRPC", strings.Contains(read(t, "consumer_test.go"), `"google.golang.org/grpc`), false)
}
