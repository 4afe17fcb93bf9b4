package integration

import (
	"fmt"
	"io"
	"log"
	"maps"
	"net/http"
	"net/http/httptest"
	"reflect"
	"regexp"
	"slices"
	"strings"
	"testing"
)

// site is a server on loopback.
type site struct {
	*httptest.Server
	t *testing.T
}

var protocols = []string{"HTTP/1.1", "HTTP/2.0"}

func serve(t *testing.T, protocol string, h http.Handler) site {
	s := httptest.NewUnstartedServer(h)
	s.Config.ErrorLog = log.New(io.Discard, "", 0)
	only := new(http.Protocols)
	only.SetHTTP1(protocol == "HTTP/1.1")
	only.SetUnencryptedHTTP2(protocol == "HTTP/2.0")
	s.Config.Protocols = only
	s.Start()
	s.Client().Transport.(*http.Transport).Protocols = only
	t.Cleanup(s.Close)
	return site{s, t}
}

// response is what a caller gets. The headers that the guard adds are kept apart.
type response struct {
	answer
	reason   string
	replayed bool
}

type answer struct {
	Status          int // 0 if the connection broke
	Header, Trailer http.Header
	Body            string
}

// send takes headers in pairs, and follows redirects.
func (s site) send(line, key, body string, headers ...string) (got response) {
	method, target, _ := strings.Cut(line, " ")
	req, err := http.NewRequestWithContext(s.t.Context(), method, s.URL+target, strings.NewReader(body))
	check(s.t, err)
	if key != "" {
		req.Header["idempotency-key"] = []string{key} // in lower case, so that the client never resends it
	}
	for pair := range slices.Chunk(headers, 2) {
		req.Header.Set(pair[0], pair[1])
	}
	resp, err := s.Client().Do(req)
	if err != nil {
		return got
	}
	defer resp.Body.Close()
	text, err := io.ReadAll(resp.Body)
	if err != nil {
		return got
	}
	return response{
		answer{resp.StatusCode, withoutGuards(resp.Header), withoutGuards(resp.Trailer), string(text)},
		resp.Header.Get("Idempotent-Reason"), resp.Header.Get("Idempotent-Replayed") == "true",
	}
}

// withoutGuards leaves out the date too.
func withoutGuards(h http.Header) http.Header {
	kept := http.Header{}
	maps.Copy(kept, h)
	maps.DeleteFunc(kept, func(name string, _ []string) bool {
		return name == "Date" || strings.Contains(name, "Idempotent-") || strings.HasSuffix(name, "Grpc-Retry-Pushback-Ms")
	})
	return kept
}

func (r response) want(t *testing.T, status int, text string) {
	t.Helper()
	if r.Status != status || !strings.Contains(r.Body, text) {
		t.Fatalf("got %d %.300q, want %d with %q", r.Status, r.Body, status, text)
	}
}

func wantSame[T any](t *testing.T, what string, got, want T) {
	t.Helper()
	if !reflect.DeepEqual(got, want) {
		t.Fatalf("%s:\n got %s\nwant %s", what, brief(got), brief(want))
	}
}

var filler = regexp.MustCompile("x{20,}")

func brief(v any) string {
	return filler.ReplaceAllStringFunc(fmt.Sprintf("%#v", v), func(run string) string { return fmt.Sprint(len(run), "*x") })
}
