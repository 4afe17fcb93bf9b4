package integration

import (
	"flag"
	"fmt"
	"hash/fnv"
	"io"
	"math/rand/v2"
	"net/http"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/felixge/httpsnoop"
	"github.com/gin-gonic/gin"
	"github.com/labstack/echo/v4"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/idemhttp"
	"github.com/idempotency/idempotency/store/memstore"
)

// program is a generated handler.
type program struct {
	Headers [][2]string
	// Style is how it responds: "silent", "status", "json", "text" and "error" use the router's own
	// methods, and "raw" writes Pieces.
	Style                  string
	Status                 int
	Pieces                 []int // their sizes
	Flush, Length, Trailer bool
	Panic                  string // "", "bug" or "abort", after all of that
}

func pick[T any](random *rand.Rand, from ...T) T { return from[random.IntN(len(from))] }

// seeded gives each test the same programs on every run.
func seeded(t *testing.T) *rand.Rand {
	name := fnv.New64()
	_, _ = io.WriteString(name, t.Name())
	return rand.New(rand.NewPCG(1, name.Sum64()))
}

func newProgram(random *rand.Rand) program {
	p := program{
		Style:  pick(random, "silent", "status", "json", "text", "error", "raw", "raw"),
		Status: pick(random, 200, 200, 200, 201, 303, 402, 404, 409, 429, 500, 503),
		Panic:  pick(random, "", "", "", "", "", "bug", "abort"),
	}
	for range random.IntN(3) {
		p.Headers = append(p.Headers, pick(random, [2]string{"Retry-After", "7"}, [2]string{"Link", "</a>"}, [2]string{"Vary", "Accept"}))
	}
	switch p.Style {
	case "silent":
		p.Status = 200
	case "status":
		p.Status = pick(random, p.Status, 204)
	case "error":
		p.Status = pick(random, 402, 404, 500, 503)
	case "raw":
		for range 1 + random.IntN(3) {
			p.Pieces = append(p.Pieces, pick(random, 1, 40, 6000))
		}
		p.Flush, p.Trailer = random.IntN(3) == 0, random.IntN(3) == 0
		p.Length = !p.Trailer && random.IntN(3) == 0
	}
	return p
}

// methods is how a router's handlers respond.
type methods struct {
	status     func(code int)
	json, text func(code int, body string)
	fail       func(code int)
}

func (p program) run(w http.ResponseWriter, m methods) {
	for _, h := range p.Headers {
		w.Header().Add(h[0], h[1])
	}
	switch p.Style {
	case "status":
		m.status(p.Status)
	case "json":
		m.json(p.Status, "paid")
	case "text":
		m.text(p.Status, "paid")
	case "error":
		m.fail(p.Status)
	case "raw":
		p.write(w)
	}
	switch p.Panic {
	case "bug":
		panic("bug")
	case "abort":
		panic(http.ErrAbortHandler)
	}
}

func (p program) write(w http.ResponseWriter) {
	w.Header().Set("Content-Type", "text/plain")
	if p.Length {
		size := len(p.Panic) // so a panic cuts the body short
		for _, piece := range p.Pieces {
			size += piece
		}
		w.Header().Set("Content-Length", strconv.Itoa(size))
	}
	if p.Trailer {
		w.Header().Set("Trailer", "Cost")
	}
	w.WriteHeader(p.Status)
	for _, size := range p.Pieces {
		_, _ = io.Copy(w, io.LimitReader(strings.NewReader(strings.Repeat("x", size)), int64(size)))
		if p.Flush {
			_ = http.NewResponseController(w).Flush()
		}
	}
	if p.Trailer {
		w.Header().Set("Cost", "2")
	}
}

// wholeBeforePanic says that a guard which cannot see the panic has nothing to doubt.
func (p program) wholeBeforePanic(indirect bool) bool {
	return p.Status >= 300 || p.Style == "json" || p.Status == 204 || indirect && (p.Style == "text" || p.Style == "status")
}

// shop runs one program at a time.
type shop struct {
	program atomic.Pointer[program]
	runs    atomic.Int32
	seen    atomic.Value // by the handler
	outside chan string  // what outer middleware has seen, once it has returned
}

func (s *shop) handle(w http.ResponseWriter, r *http.Request, id string, m methods) {
	s.runs.Add(1)
	body, err := io.ReadAll(r.Body)
	s.seen.Store(fmt.Sprintln(r.Proto, r.Method, r.URL, r.RequestURI, r.Host, r.Pattern, id, r.ContentLength, r.Header, string(body), err, w.Header()))
	s.program.Load().run(w, m)
}

func (s *shop) app() app {
	return app{
		plain: func(w http.ResponseWriter, r *http.Request) {
			write := func(contentType, format string) func(int, string) {
				return func(code int, body string) {
					w.Header().Set("Content-Type", contentType)
					w.WriteHeader(code)
					fmt.Fprintf(w, format, body)
				}
			}
			s.handle(w, r, r.PathValue("id"), methods{w.WriteHeader, write("application/json", "%q"), write("text/plain", "%s"),
				func(code int) { http.Error(w, "no", code) }})
		},
		gin: func(c *gin.Context) {
			s.handle(c.Writer, c.Request, c.Param("id"), methods{c.Status,
				func(code int, body string) { c.JSON(code, body) },
				func(code int, body string) { c.String(code, body) },
				func(code int) { c.AbortWithStatusJSON(code, c.Error(io.EOF)) }})
		},
		echo: func(c echo.Context) (err error) {
			s.handle(c.Response(), c.Request(), c.Param("id"), methods{
				func(code int) { err = c.NoContent(code) },
				func(code int, body string) { err = c.JSON(code, body) },
				func(code int, body string) { err = c.String(code, body) },
				func(code int) { err = echo.NewHTTPError(code, "no") }})
			return err
		},
	}
}

// watch is the outermost middleware.
func (s *shop) watch(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		seen := "a panic"
		defer func() { s.outside <- seen }()
		w.Header().Set("Vary", "Origin")
		m := httpsnoop.CaptureMetrics(next, w, r)
		seen = fmt.Sprintln(m.Code, r.Pattern, r.PathValue("id"))
	})
}

// visit is all that anybody sees of one call.
type visit struct {
	response
	handler, outside string
	runs             int32
}

func (s *shop) visit(at site, key string) (v visit) {
	s.seen.Store("")
	v.response = at.send("POST /orders/7?b=2&a=1", key, "order")
	v.Header.Del("Cost") // http.TimeoutHandler sends a trailer as a header too
	v.outside = <-s.outside
	v.handler, v.runs = strings.ReplaceAll(s.seen.Load().(string), at.Listener.Addr().String(), ""), s.runs.Swap(0)
	return v
}

func TestAFirstCallCannotTellThatItIsGuarded(t *testing.T) {
	sets := map[string]usual{
		"bare": {}, "recovery": {recovery: true}, "compression": {compression: true}, "timeout": {timeout: true}, "otel": {otel: true},
		"all": {true, true, true, true},
	}
	for _, place := range placements {
		for _, protocol := range protocols {
			for name, u := range sets {
				t.Run(place.name+"/"+protocol+"/"+name, func(t *testing.T) {
					s, random := &shop{outside: make(chan string, 1)}, seeded(t)
					unguarded := serve(t, protocol, s.watch(place.build(func(h http.Handler) http.Handler { return h }, s.app(), u)))
					guarded := serve(t, protocol, s.watch(place.build(idemhttp.Middleware(newGuard(t, memstore.New())), s.app(), u)))
					observed := serve(t, protocol, s.watch(place.build(idemhttp.Middleware(newGuard(t, memstore.New()), idemhttp.WithPolicy(idempotency.WithObserveOnly())), s.app(), u)))
					for i := range *programsPerServer {
						p := newProgram(random)
						if strings.HasPrefix(place.name, "gin") && u.compression && p.Status >= 400 {
							p.Flush = false // which gin's gzip garbles, with or without a guard
						}
						s.program.Store(&p)
						key, what := strconv.Itoa(i), fmt.Sprintf("%+v: ", p)

						want := s.visit(unguarded, "")
						wantSame(t, what+"a call with no key", s.visit(guarded, ""), want)
						wantSame(t, what+"an observed call", s.visit(observed, key), s.visit(unguarded, key))
						first := s.visit(guarded, key)
						first.reason = ""
						wantSame(t, what+"the first call", first, want)
						retry := s.visit(guarded, key)
						wantSame(t, what+"the retry's runs", retry.runs, 0)
						checkRetry(t, what, place, u, p, first.answer, retry.response)
					}
				})
			}
		}
	}
}

var programsPerServer = flag.Int("programs", 12, "how many handlers to generate for each server")

func checkRetry(t *testing.T, what string, place placement, u usual, p program, first answer, retry response) {
	t.Helper()
	unknown := retry.reason == "OUTCOME_UNKNOWN" && retry.Status >= 500
	writesLate := p.Style == "silent" || p.Style == "error" && strings.HasPrefix(place.name, "echo")
	switch {
	case p.Panic != "" && unknown:
		return
	case p.Panic != "" && !p.wholeBeforePanic(place.indirect):
		t.Fatalf("%sa panic's retry got %s", what, brief(retry))
	case unknown && place.asRouters && writesLate:
		retry.want(t, 500, "put the middleware around the router")
		return
	case unknown && place.indirect && p.Status < 300 && (u.recovery || strings.HasPrefix(place.name, "gin")):
		retry.want(t, 500, "put the middleware directly around the router")
		return
	}
	wantSame(t, what+"the retry's marks", [2]bool{retry.replayed, unknown}, [2]bool{p.Status < 500, p.Status >= 500})
	// How a body is framed depends on when it was flushed.
	first.Header.Del("Content-Length")
	retry.Header.Del("Content-Length")
	wantSame(t, what+"the retry", retry.answer, first)
}
