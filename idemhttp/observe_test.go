package idemhttp_test

import (
	"bufio"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/idemhttp"
	"github.com/idempotency/idempotency/internal/dev/rig"
)

// observedSite is a site that only observes, and its events as text.
type observedSite struct {
	*site
	guard  *idempotency.Guard
	events rig.List[string]
}

func serveObserved(t *testing.T, h http.HandlerFunc, opts ...idemhttp.Option) *observedSite {
	s := &observedSite{}
	s.guard = newGuard(idempotency.WithObserveOnly(), idempotency.WithObserver(func(_ context.Context, e idempotency.Event) {
		s.events.Add(strings.TrimSpace(fmt.Sprint(e.Decision, " ", e.Key)))
	}))
	s.site = serve(t, idemhttp.Middleware(s.guard, opts...), h)
	return s
}

func (s *observedSite) wantEvents(want ...string) {
	s.Helper()
	rig.Eventually(s.T, "the calls are reported", func() bool { return len(s.events.All()) >= len(want) })
	rig.WantEqual(s.T, "events", s.events.All(), want)
}

func TestObservedBodiesStreamBothWays(t *testing.T) {
	s := serveObserved(t, func(w http.ResponseWriter, r *http.Request) {
		control := http.NewResponseController(w)
		_ = control.EnableFullDuplex()
		for lines := bufio.NewScanner(r.Body); lines.Scan(); _ = control.Flush() {
			_, _ = fmt.Fprintln(w, lines.Text(), r.Header.Get("Idempotency-Key"))
		}
	})
	var want []string
	for _, c := range [][2]string{{"a", "executed k"}, {"a", "replayed k"}, {"b", "refused k"}} {
		body, send := io.Pipe()
		req := must(http.NewRequestWithContext(t.Context(), http.MethodPost, s.URL, body))
		req.Header.Set("Idempotency-Key", "k")
		go func() { _, _ = fmt.Fprintln(send, c[0]) }()
		resp, err := s.Client().Do(req)
		rig.WantEqual(t, "the error", err, nil)
		// The request has not ended yet.
		rig.WantEqual(t, "the first line", must(bufio.NewReader(resp.Body).ReadString('\n')), c[0]+" k\n")
		_ = send.Close()
		must(io.ReadAll(resp.Body))
		_ = resp.Body.Close()
		want = append(want, c[1])
		s.wantEvents(want...)
	}
}

func TestObservedBodyMayBeOverTheLimit(t *testing.T) {
	s, large := serveObserved(t, nil, idemhttp.WithMaxBodySize(1000)), strings.Repeat("x", 1<<20)
	s.want(s.send("POST /", large), http.StatusOK, large, 1)

	req := must(http.NewRequestWithContext(t.Context(), http.MethodPost, s.URL, struct{ io.Reader }{strings.NewReader(large)}))
	req.Header.Set("Idempotency-Key", "of unknown length")
	resp, err := s.Client().Do(req)
	rig.WantEqual(t, "the error", err, nil)
	defer resp.Body.Close()
	rig.WantEqual(t, "the echo is whole", string(must(io.ReadAll(resp.Body))) == large, true)
	s.wantEvents("refused", "refused")
}

func TestObservedKeyFuncSeesWhatTheHandlerHasRead(t *testing.T) {
	s := serveObserved(t, func(_ http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/read" {
			must(io.ReadAll(r.Body))
		}
	}, idemhttp.WithKeyFunc(func(r *http.Request) (string, error) {
		if id := r.Header.Get("Event-Id"); id != "" {
			return id, nil
		}
		var event struct{ ID string }
		err := json.NewDecoder(r.Body).Decode(&event)
		return event.ID, err
	}))
	s.send("POST /read", `{"id": "e1"}`, "Content-Type", "application/json")
	s.send("POST /read", `{"id":"e1"}`, "Content-Type", "application/json")
	s.wantEvents("executed e1", "replayed e1")
	s.send("POST /unread", `{"id": "e2"}`)
	s.send("POST /unread", `{}`, "Event-Id", "e3")
	s.wantEvents("executed e1", "replayed e1", "executed e3")
	s.want(s.send("POST /read", `not JSON`), http.StatusOK, "", 5)
	s.wantEvents("executed e1", "replayed e1", "executed e3", "refused")
	rig.WantEqual(t, "calls dropped", s.guard.Stats().DroppedObservations, 1)
}

func TestObservedResponseIsAsWithNoGuard(t *testing.T) {
	for name, h := range map[string]http.HandlerFunc{
		"left_unknown k": func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Trailer", "Cost")
			http.Error(w, "no bank", http.StatusBadGateway)
			w.Header().Set("Cost", "1")
		},
		"executed k": func(w http.ResponseWriter, _ *http.Request) {
			conn, _, _ := w.(http.Hijacker).Hijack()
			_, _ = io.WriteString(conn, "HTTP/1.1 201 Created\r\nContent-Length: 2\r\n\r\nok")
			_ = conn.Close()
		},
	} {
		s, bare := serveObserved(t, h), serve(t, func(h http.Handler) http.Handler { return h }, h)
		rig.WantEqual(t, "the response", s.send("POST /", "body"), bare.send("POST /", "body"))
		s.wantEvents(name)
	}
}
