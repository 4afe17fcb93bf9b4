package idemhttp_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"runtime"
	"strings"
	"testing"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/idemhttp"
)

func (s *site) post() (*http.Response, error) {
	req := must(http.NewRequestWithContext(s.Context(), http.MethodPost, s.URL, nil))
	req.Header["idempotency-key"] = []string{"k"} // in lower case, so that the client never resends it
	return s.Client().Do(req)
}

func TestALargeResponseIsNotHeldInMemory(t *testing.T) {
	const size = 128 << 20
	piece := make([]byte, 32<<10)
	s := serve(t, guarded(), func(w http.ResponseWriter, _ *http.Request) {
		for range size / len(piece) {
			_, _ = w.Write(piece)
		}
	})
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	resp, err := s.post()
	if err != nil {
		t.Fatal(err)
	}
	defer resp.Body.Close()
	got := must(io.Copy(io.Discard, resp.Body))
	runtime.ReadMemStats(&after)
	if allocated := after.TotalAlloc - before.TotalAlloc; got != size || allocated > size/4 {
		t.Errorf("got %d bytes, and %d were allocated", got, allocated)
	}
	s.want(s.send("POST /", ""), 500, "RESULT_LOST", 1)
}

func TestAResponseOverTheLimitIsPassedOnAsItIsWritten(t *testing.T) {
	for code, retry := range map[int]struct {
		status int
		reason string
	}{201: {500, "RESULT_LOST"}, 402: {500, "RESULT_LOST"}, 503: {503, "OUTCOME_UNKNOWN"}} {
		arrived := make(chan struct{})
		s := serve(t, guarded(idemhttp.WithPolicy(idempotency.WithMaxAnswerSize(4))), func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Trailer", "Cost")
			w.WriteHeader(code)
			_, _ = io.WriteString(w, "123")
			_, _ = io.WriteString(w, "45")
			w.(http.Flusher).Flush()
			<-arrived
			_, _ = io.WriteString(w, "6")
			w.Header().Set("Cost", "2")
		})
		resp, err := s.post()
		close(arrived)
		if err != nil {
			t.Fatal(err)
		}
		if body := string(must(io.ReadAll(resp.Body))); resp.StatusCode != code || body != "123456" || strings.Join(resp.Trailer["Cost"], ",") != "2" {
			t.Errorf("got %d %q with the trailers %v", resp.StatusCode, body, resp.Trailer)
		}
		_ = resp.Body.Close()
		s.want(s.send("POST /", ""), retry.status, retry.reason, 1)
	}
}

func TestASuccessThatTheGuardOverrulesNeverArrivesWhole(t *testing.T) {
	for _, body := range []string{"paid", "paid, at length"} {
		policy := idemhttp.WithPolicy(idempotency.WithMaxAnswerSize(4), idempotency.WithRerun())
		s := serve(t, guarded(policy), func(w http.ResponseWriter, r *http.Request) {
			_, _ = idempotency.Step(r.Context(), "charge", func(context.Context) (int, error) { return 0, errors.New("timeout") })
			_, _ = io.WriteString(w, body)
		})
		resp, err := s.post()
		if err == nil {
			_, err = io.ReadAll(resp.Body)
			_ = resp.Body.Close()
		}
		if err == nil && resp.StatusCode < 500 {
			t.Errorf("the caller of %q got %d", body, resp.StatusCode)
		}
	}
}

func TestA5xxIsGivenAgainAsItWasWritten(t *testing.T) {
	for _, c := range []struct{ body, retry, retryAfter string }{
		{"try later", "try later", "7"},
		{strings.Repeat("x", 40<<10), `"detail":"POST / answered 503: xxx`, ""},
	} {
		s := serve(t, guarded(), func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Retry-After", "7")
			w.Header().Set("Set-Cookie", "s=1")
			http.Error(w, c.body, http.StatusServiceUnavailable)
		})
		for _, want := range [][3]string{{c.body, "7", "s=1"}, {c.retry, c.retryAfter, ""}} {
			got := s.send("POST /", "")
			s.want(got, 503, want[0], 1)
			if h := got.header; h.Get("Retry-After") != want[1] || h.Get("Set-Cookie") != want[2] || h.Get("Idempotent-Reason") != "OUTCOME_UNKNOWN" {
				t.Errorf("got the headers %v", h)
			}
		}
	}
}

func TestARerunGivesTheErrorThatBeganTheUndo(t *testing.T) {
	var s *site
	undo := idempotency.WithUndo(func(context.Context, int) error {
		if s.runs.Load() == 1 {
			return idempotency.NotExecuted(errors.New("busy"))
		}
		return nil
	})
	s = serve(t, guarded(idemhttp.WithPolicy(idempotency.WithRerun())), func(w http.ResponseWriter, r *http.Request) {
		_, _ = idempotency.Step(r.Context(), "charge", func(context.Context) (int, error) { return 1, nil }, undo)
		http.Error(w, fmt.Sprint("sold out in run ", s.runs.Load()), http.StatusGone)
	})
	s.want(s.send("POST /", ""), 503, "not yet undone", 1)
	for range 2 {
		s.want(s.send("POST /", ""), 410, "sold out in run 1", 2)
	}
}
