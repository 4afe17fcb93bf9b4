package idemhttp_test

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"mime/multipart"
	"net"
	"net/http"
	"net/http/httptest"
	"os/exec"
	"reflect"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/idemhttp"
	"github.com/idempotency/idempotency/internal/dev/servers/servertest"
	"github.com/idempotency/idempotency/store/memstore"
)

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func newGuard(opts ...idempotency.Option) *idempotency.Guard {
	return must(idempotency.New(memstore.New(), idempotency.SharedScope, append(opts, idempotency.WithLogger(slog.New(slog.DiscardHandler)))...))
}

type site struct {
	*testing.T
	*httptest.Server
	runs atomic.Int32
}

// serve starts a server. A nil h echoes the body.
func serve(t *testing.T, wrap func(http.Handler) http.Handler, h http.HandlerFunc) *site {
	s := &site{T: t}
	s.Server = httptest.NewServer(wrap(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if s.runs.Add(1); h != nil {
			h(w, r)
			return
		}
		_, _ = w.Write(must(io.ReadAll(r.Body)))
	})))
	t.Cleanup(s.Close)
	return s
}

func guarded(opts ...idemhttp.Option) func(http.Handler) http.Handler {
	return idemhttp.Middleware(newGuard(), opts...)
}

type reply struct {
	status          int
	header, trailer http.Header
	body            string
}

// send takes headers in pairs. The key is "k" unless they have another, or "" for none.
func (s *site) send(line, body string, headers ...string) reply {
	method, target, _ := strings.Cut(line, " ")
	req := must(http.NewRequestWithContext(s.Context(), method, s.URL+target, strings.NewReader(body)))
	req.Header.Set("Idempotency-Key", "k")
	for pair := range slices.Chunk(headers, 2) {
		if req.Header.Set(pair[0], pair[1]); pair[1] == "" {
			req.Header.Del(pair[0])
		}
	}
	req.Host = req.Header.Get("Host")
	resp, err := s.Client().Do(req)
	if err != nil {
		s.Fatal(err)
	}
	defer resp.Body.Close()
	text := string(must(io.ReadAll(resp.Body)))
	resp.Header.Del("Date")
	return reply{resp.StatusCode, resp.Header, resp.Trailer, text}
}

func (s *site) want(got reply, status int, text string, runs int32) {
	s.Helper()
	if got.status != status || !strings.Contains(got.body, text) || s.runs.Load() != runs {
		s.Errorf("got %d %.300q after %d runs, want %d with %q after %d", got.status, got.body, s.runs.Load(), status, text, runs)
	}
}

// The first response and its replay are both what the handler gives with no guard.
func TestReplayIsExact(t *testing.T) {
	for name, h := range map[string]http.HandlerFunc{
		"nothing":    func(http.ResponseWriter, *http.Request) {},
		"no content": func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusNoContent) },
		"sniffed":    func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, "<html>\xff\x00") },
		"not found":  http.NotFound,
		"created": func(w http.ResponseWriter, _ *http.Request) {
			w.Header()["Link"], w.Header()["Content-Type"] = []string{"b", "a"}, nil
			w.WriteHeader(http.StatusEarlyHints)
			w.WriteHeader(http.StatusCreated)
			w.Header().Set("Too-Late", "yes")
			_, _ = io.Copy(w, io.LimitReader(strings.NewReader(strings.Repeat("x", 1<<20)), 1<<20))
		},
		"trailers": func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Trailer", "Checksum")
			_, _ = io.WriteString(w, "body")
			w.Header().Set("Checksum", "1")
			w.Header().Set(http.TrailerPrefix+"Late", "2")
		},
	} {
		t.Run(name, func(t *testing.T) {
			s := serve(t, guarded(), h)
			want := s.send("POST /", "", "Idempotency-Key", "")
			want.header.Set("Idempotent-Final", fmt.Sprint(want.status))
			for range 2 {
				if got := s.send("POST /", ""); !reflect.DeepEqual(got, want) || s.runs.Load() != 2 {
					t.Errorf("after %d runs got %.300v, want %.300v", s.runs.Load(), got, want)
				}
				want.header.Set("Idempotent-Replayed", "true")
			}
		})
	}
}

func TestOuterHeadersAreFreshAndCredentialsNeedEncryption(t *testing.T) {
	for encrypted, guard := range map[bool]*idempotency.Guard{false: newGuard(), true: newGuard(idempotency.WithEncryption(make([]byte, 32)))} {
		s := serve(t, func(next http.Handler) http.Handler {
			next = idemhttp.Middleware(guard)(next)
			return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				for _, name := range []string{"Request-Id", "Vary", "Dropped", "Set-Cookie"} {
					w.Header().Set(name, r.Header.Get("N"))
				}
				next.ServeHTTP(w, r)
			})
		}, func(w http.ResponseWriter, r *http.Request) {
			w.Header().Add("Vary", "Accept")
			w.Header().Add("Set-Cookie", "s=1")
			w.Header().Del("Dropped")
			_, _ = io.WriteString(w, w.Header().Get("Request-Id")+r.Header.Get("Idempotency-Key"))
		})
		for n, want := range []string{"1 [1] [1 Accept] [] [1 s=1]", map[bool]string{false: "1 [2] [2 Accept] [] [2]", true: "1 [2] [2 Accept] [] [2 s=1]"}[encrypted]} {
			r := s.send("POST /", "", "N", fmt.Sprint(n+1))
			if got := fmt.Sprintf("%s %v %v %v %v", r.body, r.header["Request-Id"], r.header["Vary"], r.header["Dropped"], r.header["Set-Cookie"]); got != want {
				t.Errorf("encrypted %v: got %s, want %s", encrypted, got, want)
			}
		}
	}
}

func TestReadsPassThrough(t *testing.T) {
	s := serve(t, guarded(idemhttp.WithPolicy(idempotency.WithRequiredKey())), nil)
	for i, method := range []string{"GET", "GET", "HEAD", "HEAD", "OPTIONS", "OPTIONS"} {
		s.want(s.send(method+" /", ""), 200, "", int32(i+1))
	}
	s.want(s.send("DELETE /", "", "Idempotency-Key", ""), 400, "KEY_REQUIRED", 6)
}

func TestOffHidesTheKey(t *testing.T) {
	s := serve(t, guarded(idemhttp.WithPolicy(idempotency.Off())), func(w http.ResponseWriter, r *http.Request) {
		_, _ = fmt.Fprint(w, r.Header["Idempotency-Key"])
	})
	s.want(s.send("POST /", ""), 200, "[]", 1)
}

func TestAKeyStandsForOneRequest(t *testing.T) {
	guard := newGuard()
	s := serve(t, func(next http.Handler) http.Handler {
		mux := http.NewServeMux()
		for _, prefix := range []string{"/v1", "/v2"} {
			mux.Handle(prefix+"/", http.StripPrefix(prefix, idemhttp.Middleware(guard)(next)))
		}
		mux.Handle("/own/", idemhttp.Middleware(guard, idemhttp.WithOperation("/own/any"), idemhttp.WithPolicy(idempotency.WithoutFingerprint()))(next))
		return mux
	}, nil)
	s.want(s.send("POST /v1/a?x=1", "b"), 200, "b", 1)
	s.want(s.send("POST /v1/a?x=1", "b", "Host", "10.0.0.2:81", "User-Agent", "other"), 200, "b", 1)
	for _, r := range []reply{
		s.send("PUT /v1/a?x=1", "b"), s.send("POST /v2/a?x=1", "b"), s.send("POST /v1/b?x=1", "b"), s.send("POST /v1/a?x=2", "b"),
		s.send("POST /v1/a?x=1", "c"), s.send("POST /v1/a?x=1", "b", "Host", "shop.test"), s.send("POST /v1/a?x=1", "b", "Content-Type", "text/csv"),
	} {
		s.want(r, 422, `"reason":"KEY_REUSED"`, 1)
		if got := r.header.Get("Content-Type"); got != "application/problem+json" {
			t.Errorf("a refusal is %s", got)
		}
	}
	s.want(s.send("POST /own/a", "first"), 200, "first", 2)
	s.want(s.send("POST /own/a?x=1", "second"), 200, "first", 2)
	s.want(s.send("POST /own/b", "first"), 422, "KEY_REUSED", 2)
}

func TestSpellingsOfARequest(t *testing.T) {
	const form, multi = "application/x-www-form-urlencoded", "multipart/form-data; boundary=b"
	parts := func(pairs ...string) (body string) {
		for pair := range slices.Chunk(pairs, 2) {
			body += "--b\r\nContent-Disposition: form-data; name=" + pair[0] + "\r\n\r\n" + pair[1] + "\r\n"
		}
		return body + "--b--\r\n"
	}
	s := serve(t, guarded(), nil)
	for i, c := range []struct {
		contentType string
		a, b        string // the target, or with a content type the body
		same        bool
	}{
		{"", "/?a=1&b=2", "/?b=2&a=1", true},
		{"", "/?c=3&a=x+y&b=2", "/?b=%32&c=3&a=x%20y", true},
		{"", "/?a=1&a=2", "/?a=2&a=1", false},
		{"", "/?a=1&b=2", "/?a=1%26b=2", false},
		{"", "/?a=1&b=%zz", "/?a=1&b=%yy", false},
		{"", "/?a=1;b=2", "/?a=1;b=3", false},
		{"", "/orders/", "//orders", true},
		{"", "/a%2Fb", "/a/b", false},
		{form, "c=3&a=1&b=2", "b=2&a=1&c=3", true},
		{form, "a=1&a=2", "a=2&a=1", false},
		{form, `{"note":"100%"}`, `{"note":"200%"}`, false},
		{"text/plain", "a=1&b=2", "b=2&a=1", false},
		{multi, parts("c", "3", "a", "1", "b", "2"), parts("b", "2", "a", "1", "c", "3"), true},
		{multi, parts("a", "1", "a", "2"), parts("a", "2", "a", "1"), false},
		{multi, parts("a", "1", "b", "2"), parts("b", "1", "a", "2"), false},
	} {
		send := func(text string) reply {
			if c.contentType == "" {
				return s.send("POST "+text, "", "Idempotency-Key", fmt.Sprint(i))
			}
			return s.send("POST /", text, "Idempotency-Key", fmt.Sprint(i), "Content-Type", c.contentType)
		}
		s.want(send(c.a), 200, "", int32(i+1))
		if got := send(c.b); (got.status == 200) != c.same || s.runs.Load() != int32(i+1) {
			t.Errorf("%q then %q got %d", c.a, c.b, got.status)
		}
	}
}

func TestAnAbsoluteTargetMayNameAnotherReplica(t *testing.T) {
	runs := 0
	h := guarded()(http.HandlerFunc(func(http.ResponseWriter, *http.Request) { runs++ }))
	for _, target := range []string{"http://127.0.0.1:1/pay?a=1", "http://127.0.0.1:2/pay?a=1", "/pay?a=1"} {
		w, r := httptest.NewRecorder(), httptest.NewRequest(http.MethodPost, target, nil)
		r.Host, r.Header["Idempotency-Key"] = "127.0.0.1", []string{"k"}
		if h.ServeHTTP(w, r); w.Code != 200 || runs != 1 {
			t.Errorf("%s got %d after %d runs", target, w.Code, runs)
		}
	}
}

func TestJSON(t *testing.T) {
	long, deep := strings.Repeat("x", 300), strings.Repeat(`{"a":`, 9000)+"1"+strings.Repeat("}", 9000)
	s := serve(t, guarded(), nil)
	for i, c := range []struct {
		a, b string
		same bool
	}{
		{`{"a":1,"b":[true,{"c":null,"d":"\""}]}`, "\n{ \"b\" : [ true,\t{\"d\":\"\\\"\", \"c\":null} ], \"a\":1 } ", true},
		{`{"a":{"x":"` + long + `","y":1}}`, `{"a":{"y":1,"x":"` + long + `"}}`, true},
		{deep, " " + deep, true},
		{`7`, ` 7 `, true},
		{`{"a":{"x":"` + long + `","y":1}}`, `{"a":{"y":2,"x":"` + long + `"}}`, false},
		{`{"n":9007199254740993}`, `{"n":9007199254740992}`, false},
		{`[0.10000000000000000001]`, `[0.1]`, false},
		{`[1,2]`, `[2,1]`, false},
		{`[1,2]`, `[12]`, false},
		{`[[1],2]`, `[[1,2]]`, false},
		{`["a b"]`, `["ab"]`, false},
		{`{"a":1,"a":2}`, `{"a":2,"a":1}`, false},
		{`{"a":1,"a":2}`, `{"a":2}`, false},
		{`{"a":1,"A":2}`, `{"A":2,"a":1}`, false},
		{`{"a":1,"\u0061":2}`, `{"\u0061":2,"a":1}`, false},
		{"{\"k\":1,\"\u212a\":2}", "{\"\u212a\":2,\"k\":1}", false},
		{`{"a_b":1,"aB":2}`, `{"aB":2,"a_b":1}`, false},
		{"[\"\xff\"]", "[\"\xfe\"]", false},
		{`["\ud800"]`, `["\ud801"]`, false},
		{`[1,2]`, `[1 2]`, false},
		{`[1]`, `[1,]`, false},
		{`{"a":1}`, `{"a" 1}`, false},
		{`{"a":1}`, `{"a":1}` + "\x00", false},
		{`["a\\", "b c"]`, `["a\\","b c"]`, true},
		{`["a\", b"]`, `["a\",b"]`, false},
		{`{"a":1} {"a":2}`, `{"a":1} {"a":3}`, false},
	} {
		headers := []string{"Idempotency-Key", fmt.Sprint(i), "Content-Type", "application/json"}
		s.want(s.send("POST /", c.a, headers...), 200, c.a, int32(i+1))
		if got := s.send("POST /", c.b, headers...); (got.status == 200) != c.same || s.runs.Load() != int32(i+1) {
			t.Errorf("%.80s then %.80s got %d", c.a, c.b, got.status)
		}
	}
}

func TestMultipart(t *testing.T) {
	s := serve(t, guarded(), func(w http.ResponseWriter, r *http.Request) { _, _ = io.WriteString(w, r.FormValue("to")) })
	send := func(to, filename, content string) reply {
		var body bytes.Buffer
		form := multipart.NewWriter(&body) // with a new boundary
		_ = form.WriteField("to", to)
		_, _ = io.WriteString(must(form.CreateFormFile("f", filename)), content)
		_ = form.Close()
		return s.send("POST /", body.String(), "Content-Type", form.FormDataContentType())
	}
	s.want(send("ann", "a.pdf", "x"), 200, "ann", 1)
	s.want(send("ann", "a.pdf", "x"), 200, "ann", 1)
	for _, r := range []reply{send("ben", "a.pdf", "x"), send("ann", "b.pdf", "x"), send("ann", "a.pdf", "y")} {
		s.want(r, 422, "KEY_REUSED", 1)
	}
	malformed := []string{"Idempotency-Key", "bad", "Content-Type", "multipart/form-data; boundary=b"}
	s.want(s.send("POST /", "--b\r\none--b--", malformed...), 200, "", 2)
	s.want(s.send("POST /", "--b\r\ntwo--b--", malformed...), 422, "KEY_REUSED", 2)
}

func TestBodyLimit(t *testing.T) {
	s := serve(t, guarded(idemhttp.WithMaxBodySize(4)), nil)
	// No body is ever finished, so a reply shows that it was not waited for.
	for rest, want := range map[string]int{
		"Content-Length: 1000000000\r\n\r\n":               413,
		"Transfer-Encoding: chunked\r\n\r\n5\r\n12345\r\n": 413,
		"Transfer-Encoding: chunked\r\n\r\nnonsense\r\n":   400,
	} {
		conn := must(net.Dial("tcp", s.Listener.Addr().String()))
		_, _ = io.WriteString(conn, "POST / HTTP/1.1\r\nHost: 127.0.0.1\r\nIdempotency-Key: k\r\n"+rest)
		resp, err := http.ReadResponse(bufio.NewReader(conn), nil)
		if err != nil {
			t.Fatal(err)
		}
		s.want(reply{status: resp.StatusCode, body: string(must(io.ReadAll(resp.Body)))}, want, "did not run", 0)
		_, _ = resp.Body.Close(), conn.Close()
	}
	s.want(s.send("POST /", "1234"), 200, "1234", 1)
	s.want(s.send("POST /", "no key, no limit", "Idempotency-Key", ""), 200, "no limit", 2)
}

func TestKeyFromTheRequest(t *testing.T) {
	s := serve(t, guarded(idemhttp.WithMaxBodySize(20), idemhttp.WithKeyFunc(func(r *http.Request) (string, error) {
		var event struct{ ID string }
		err := json.NewDecoder(r.Body).Decode(&event)
		return event.ID, err
	})), nil)
	send := func(body string) reply { return s.send("POST /hook", body, "Idempotency-Key", "") }
	s.want(send(`{"id":"é1"}`), 200, `{"id":"é1"}`, 1)
	s.want(send(`{"id":"é1"}`), 200, `{"id":"é1"}`, 1)
	s.want(send(`{"id":"é2"}`), 200, `{"id":"é2"}`, 2)
	s.want(send(`{"other":1}`), 200, `{"other":1}`, 3)
	s.want(send(`{`), 400, "no key could be made", 3)
	s.want(send(strings.Repeat(" ", 21)), 413, "limit of 20 bytes", 3)
}

func TestBreakage(t *testing.T) {
	var asked []string
	s := serve(t, guarded(idemhttp.WithPolicy(idempotency.WithReconcile(func(_ context.Context, r *http.Request) (idempotency.Verdict, error) {
		if asked = append(asked, string(must(io.ReadAll(r.Body)))); len(asked) == 1 {
			return idempotency.Verdict{}, nil
		}
		return idempotency.Succeeded(&idemhttp.Response{Status: 201, Header: http.Header{"Location": {"/1"}}, Body: []byte("found")}), nil
	}))), func(w http.ResponseWriter, _ *http.Request) { http.Error(w, "the bank hung up", http.StatusBadGateway) })
	s.want(s.send("POST /pay", "b"), 502, "the bank hung up", 1)
	s.want(s.send("POST /pay", "b"), 500, "OUTCOME_UNKNOWN", 1)
	got := s.send("POST /pay", "b")
	if s.want(got, 201, "found", 1); got.header.Get("Location") != "/1" || !slices.Equal(asked, []string{"b", "b"}) {
		t.Errorf("got the headers %v after asking about %q", got.header, asked)
	}
}

func TestAHandlerThatGivesUpLeavesNoAnswer(t *testing.T) {
	for _, streams := range []bool{false, true} {
		s := serve(t, func(next http.Handler) http.Handler {
			next = guarded(idemhttp.WithPolicy(idempotency.WithGrace(0)))(next)
			return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				ctx, leave := context.WithCancel(r.Context())
				defer leave()
				next.ServeHTTP(w, r.WithContext(context.WithValue(ctx, plain{}, leave)))
			})
		}, func(w http.ResponseWriter, r *http.Request) {
			if streams {
				_, _ = io.WriteString(w, "the first half")
				w.(http.Flusher).Flush()
			}
			r.Context().Value(plain{}).(context.CancelFunc)()
			<-r.Context().Done()
		})
		for range 2 {
			s.want(s.send("POST /", ""), 500, "OUTCOME_UNKNOWN", 1)
		}
	}
}

func TestSettling(t *testing.T) {
	guard := newGuard()
	s := serve(t, idemhttp.Middleware(guard), func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusNotImplemented) })
	for i, c := range []struct {
		verdict idempotency.Verdict
		status  int
		text    string
	}{
		{idempotency.Succeeded(idemhttp.Response{Status: 202, Body: []byte("\xff")}), 202, "\xff"},
		{idempotency.Succeeded(map[string]int{"id": 7}), 200, `{"id":7}`},
		{idempotency.Succeeded(idemhttp.Response{Status: 99}), 500, "RESULT_LOST"},
		{idempotency.Failed(status.New(codes.PermissionDenied, "fraud")), 403, `"detail":"fraud"`},
	} {
		key := fmt.Sprint(i)
		s.send("POST /", "", "Idempotency-Key", key)
		s.want(s.send("POST /", "", "Idempotency-Key", key), 501, "", int32(i+1))
		if err := guard.Settle(t.Context(), must(guard.Inspect(t.Context(), "shared", "/http/request", key)), c.verdict); err != nil {
			t.Fatal(err)
		}
		s.want(s.send("POST /", "", "Idempotency-Key", key), c.status, c.text, int32(i+1))
	}
}

func TestInProgressAndFirstSent(t *testing.T) {
	var s *site
	s = serve(t, guarded(idemhttp.WithPolicy(idempotency.WithWait(0))), func(http.ResponseWriter, *http.Request) {
		got := s.send("POST /", "")
		if s.want(got, 409, "IN_PROGRESS", 1); got.header.Get("Retry-After") != "1" {
			t.Errorf("got the headers %v", got.header)
		}
	})
	s.want(s.send("POST /", ""), 200, "", 1)
	old := time.Now().Add(-48 * time.Hour).UTC().Format(http.TimeFormat)
	s.want(s.send("POST /", "", "Idempotency-Key", "l", "Repeatability-First-Sent", old), 500, "OUTCOME_UNKNOWN", 1)
	s.want(s.send("POST /", "", "Idempotency-Key", "j", "Repeatability-First-Sent", old+", "+time.Now().UTC().Format(http.TimeFormat)), 500, "OUTCOME_UNKNOWN", 1)
	s.want(s.send("POST /", "", "Idempotency-Key", "m", "Repeatability-First-Sent", "today"), 400, "not an HTTP date", 1)
}

// plain hides all of a writer but Unwrap, as much middleware does.
type plain struct{ http.ResponseWriter }

func (p plain) Unwrap() http.ResponseWriter { return p.ResponseWriter }

func TestFlushSendsNothingAndHijackFails(t *testing.T) {
	s := serve(t, func(next http.Handler) http.Handler {
		next = guarded()(next)
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { next.ServeHTTP(plain{w}, r) })
	}, func(w http.ResponseWriter, _ *http.Request) {
		w.WriteHeader(http.StatusAccepted)
		w.(http.Flusher).Flush()
		rc := http.NewResponseController(w)
		_, _, err := rc.Hijack()
		_, _ = fmt.Fprint(w, errors.Is(err, http.ErrNotSupported), rc.Flush(), rc.SetWriteDeadline(time.Time{}))
	})
	for range 2 {
		s.want(s.send("POST /", ""), 202, "true <nil> <nil>", 1)
	}
}

func TestMistakesInTheChain(t *testing.T) {
	guard := newGuard()
	s := serve(t, func(next http.Handler) http.Handler {
		return idemhttp.Middleware(guard)(idemhttp.Middleware(guard, idemhttp.WithOperation("/a/b"))(next))
	}, nil)
	s.want(s.send("POST /", ""), 500, "two guards", 0)
	if e := must(guard.Inspect(t.Context(), "shared", "/http/request", "k")); e.State != idempotency.StateAbsent {
		t.Errorf("the key is %s", e.State)
	}

	s = serve(t, func(next http.Handler) http.Handler {
		next = guarded()(next)
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { _ = r.ParseForm(); next.ServeHTTP(w, r) })
	}, nil)
	s.want(s.send("POST /", "a=1", "Content-Type", "application/x-www-form-urlencoded"), 500, "before the middleware", 0)
}

func TestBadOptions(t *testing.T) {
	for want, opt := range map[string]idemhttp.Option{
		"WithMaxBodySize":  idemhttp.WithMaxBodySize(0),
		"WithOperation":    idemhttp.WithOperation("orders"),
		"WithErrorHandler": idemhttp.WithErrorHandler(nil),
		"WithKeyFunc":      idemhttp.WithKeyFunc(nil),
		"WithTTL":          idemhttp.WithPolicy(idempotency.WithTTL(-1)),
		"WithKeyHeader":    idemhttp.WithPolicy(idempotency.WithKeyHeader("x")),
		"WithKeyField":     idemhttp.WithPolicy(idempotency.WithKeyField("id")),
		"WithReconcile": idemhttp.WithPolicy(idempotency.WithReconcile(func(context.Context, string) (idempotency.Verdict, error) {
			return idempotency.Verdict{}, nil
		})),
	} {
		t.Run(want, func(t *testing.T) {
			defer func() {
				if got := fmt.Sprint(recover()); !strings.Contains(got, want) {
					t.Errorf("the panic is %s", got)
				}
			}()
			guarded(opt)
		})
	}
}

// Go's client resends a POST that has a key, if a used connection closes before any reply.
func TestGoClientResends(t *testing.T) {
	var arrivals atomic.Int32
	s := serve(t, func(next http.Handler) http.Handler {
		next = guarded()(next)
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if r.Method == http.MethodPost && arrivals.Add(1) == 1 {
				next.ServeHTTP(httptest.NewRecorder(), r)
				panic(http.ErrAbortHandler)
			}
			next.ServeHTTP(w, r)
		})
	}, nil)
	s.send("GET /", "")
	got := s.send("POST /", "pay")
	if s.want(got, 200, "pay", 2); arrivals.Load() != 2 || got.header.Get("Idempotent-Replayed") != "true" {
		t.Errorf("after %d arrivals got the headers %v", arrivals.Load(), got.header)
	}
}

func TestCurl(t *testing.T) {
	servertest.Binary(t, "curl")
	s := serve(t, guarded(), func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusCreated) })
	for _, c := range []struct {
		key, flag, data, want string
		runs                  int32
	}{
		{"a", "--json", `{"a":1,"b":2}`, "201 Created", 1},
		{`"a"`, "--json", `{"b": 2, "a": 1}`, "Idempotent-Replayed: true", 1},
		{"a", "--json", `{"a":1,"b":3}`, `"reason":"KEY_REUSED"`, 1},
		{"b", "--form", "to=ann", "201 Created", 2},
		{"b", "--form", "to=ann", "Idempotent-Replayed: true", 2},
		{"clé", "--data", "", `"reason":"KEY_INVALID"`, 2},
	} {
		out, err := exec.CommandContext(t.Context(), "curl", "-qsSi", "--noproxy", "*", "-H", "Idempotency-Key: "+c.key, c.flag, c.data, s.URL).CombinedOutput()
		if err != nil || !strings.Contains(string(out), c.want) || s.runs.Load() != c.runs {
			t.Errorf("%+v: %v after %d runs:\n%s", c, err, s.runs.Load(), out)
		}
	}
}
