package integration

import (
	"compress/gzip"
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/gin-gonic/gin"
	"github.com/go-chi/chi/v5"
	chimiddleware "github.com/go-chi/chi/v5/middleware"
	"github.com/labstack/echo/v4"
	echomiddleware "github.com/labstack/echo/v4/middleware"
	"google.golang.org/grpc/codes"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/idemhttp"
	"github.com/idempotency/idempotency/store"
	"github.com/idempotency/idempotency/store/memstore"
)

// plainApp runs h in every router.
func plainApp(h http.HandlerFunc) app { return app{h, gin.WrapF(h), echo.WrapHandler(h)} }

// documented wraps each router in the guard, as docs/http.md does for all but chi.
// TestAnyPanicIsSeenInsideChisRecoverer has that page's line for chi. Each router has POST
// path.
func documented(once middleware, path string, h http.HandlerFunc) map[string]http.Handler {
	mux, router, engine, e := http.NewServeMux(), chi.NewRouter(), gin.Default(), usual{recovery: true}.echo()
	mux.Handle("POST "+path, h)
	router.Post(path, h)
	engine.POST(path, gin.WrapF(h))
	engine.HandleMethodNotAllowed = true
	e.POST(path, echo.WrapHandler(h))

	server, handlers := new(http.Server), map[string]http.Handler{}
	server.Handler = authenticate(once(mux))
	handlers["ServeMux"] = server.Handler
	server.Handler = authenticate(once(router))
	handlers["chi"] = server.Handler
	server.Handler = authenticate(once(engine))
	handlers["gin"] = server.Handler
	server.Handler = authenticate(once(e))
	handlers["echo"] = server.Handler
	return handlers
}

var authenticate = opaque

func counted(runs *atomic.Int32, code int) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) {
		w.WriteHeader(code)
		fmt.Fprint(w, "run ", runs.Add(1))
	}
}

func TestARoutersOwn404Or405IsNoAnswer(t *testing.T) {
	for _, router := range []string{"ServeMux", "chi", "gin", "echo"} {
		t.Run(router, func(t *testing.T) {
			var runs atomic.Int32
			once := idemhttp.Middleware(newGuard(t, memstore.New()))
			old := serve(t, protocols[0], documented(once, "/orders", counted(&runs, 201))[router])
			current := serve(t, protocols[0], documented(once, "/refunds", counted(&runs, 201))[router])

			wantSame(t, "the 404", old.send("POST /refunds", "k", ""), old.send("POST /refunds", "", ""))
			current.send("POST /refunds", "k", "").want(t, 201, "run 1")
			old.send("POST /refunds", "k", "").want(t, 201, "run 1")

			old.send("PUT /orders", "l", "").want(t, 405, "")
			old.send("POST /orders", "l", "").want(t, 201, "run 2")
		})
	}
}

func TestAHandlers404IsAnAnswer(t *testing.T) {
	for name, notFound := range map[string]http.Handler{"NotFound": http.NotFoundHandler(), "an inner router": http.NewServeMux()} {
		var runs atomic.Int32
		a := plainApp(func(w http.ResponseWriter, r *http.Request) { runs.Add(1); notFound.ServeHTTP(w, r) })
		if name == "NotFound" {
			a.gin = func(c *gin.Context) { runs.Add(1); c.Status(404) }
			a.echo = func(echo.Context) error { runs.Add(1); return echo.ErrNotFound }
		}
		for _, place := range placements {
			for _, u := range []usual{{}, {timeout: true}} {
				t.Run(name+"/"+place.name, func(t *testing.T) {
					s := serve(t, protocols[0], place.build(idemhttp.Middleware(newGuard(t, memstore.New())), a, u))
					s.send("POST /orders/7", "k", "").want(t, 404, "")
					s.send("POST /orders/7", "k", "")
					wantEqual(t, "runs", runs.Swap(0), 1)
				})
			}
		}
	}
}

func TestA404AfterAHandlerHasRoutedAgainIsAnAnswer(t *testing.T) {
	var runs atomic.Int32
	var routers map[string]http.Handler
	routers = documented(idemhttp.Middleware(newGuard(t, memstore.New())), "/orders", func(w http.ResponseWriter, r *http.Request) {
		runs.Add(1)
		r = r.Clone(r.Context())
		r.URL.Path, r.RequestURI = "/receipts", "/receipts"
		r.Method = http.MethodGet
		routers[r.URL.RawQuery].ServeHTTP(w, r)
	})
	for name, router := range routers {
		s := serve(t, protocols[0], router)
		for range 2 {
			s.send("POST /orders?"+name, name, "").want(t, 404, "")
		}
		wantEqual(t, "runs behind "+name, runs.Swap(0), 1)
	}
}

func TestA404AfterFallbackCodeIsAnAnswer(t *testing.T) {
	var runs atomic.Int32
	noRoute, wrapped, ginUse := gin.Default(), gin.Default(), gin.Default()
	noRoute.NoRoute(func(*gin.Context) { runs.Add(1) })
	wrapped.NoRoute(gin.WrapF(func(w http.ResponseWriter, _ *http.Request) { runs.Add(1); w.WriteHeader(404) }))
	ginUse.Use(func(*gin.Context) { runs.Add(1) })
	toMux, toEngine := gin.New(), gin.New()
	toMux.POST("/orders", func(*gin.Context) { runs.Add(1) }, gin.WrapH(http.NewServeMux()))
	toEngine.POST("/orders", func(*gin.Context) { runs.Add(1) }, gin.WrapH(gin.New()))
	onError, echoUse := echo.New(), echo.New()
	onError.HTTPErrorHandler = func(_ error, c echo.Context) { runs.Add(1); _ = c.NoContent(404) }
	echoUse.Use(func(next echo.HandlerFunc) echo.HandlerFunc {
		return func(c echo.Context) error { runs.Add(1); return next(c) }
	})
	for name, router := range map[string]http.Handler{
		"gin's NoRoute": noRoute, "a plain handler as gin's NoRoute": wrapped, "gin's Use": ginUse, "echo's error handler": onError, "echo's Use": echoUse,
		"gin's NoRoute in a ServeMux": mounted(noRoute), "gin's chain to a ServeMux": toMux, "gin's chain to another engine": toEngine,
	} {
		t.Run(name, func(t *testing.T) {
			s := serve(t, protocols[0], idemhttp.Middleware(newGuard(t, memstore.New()))(router))
			for range 2 {
				s.send("POST /orders", "k", "").want(t, 404, "")
			}
			wantEqual(t, "runs", runs.Swap(0), 1)
		})
	}
}

func TestJSONThatAPanicCutShortIsNoAnswerBehindChisLogger(t *testing.T) {
	var runs atomic.Int32
	router := chi.NewRouter()
	router.Use(chimiddleware.RequestLogger(&chimiddleware.DefaultLogFormatter{Logger: log.New(io.Discard, "", 0)}), chimiddleware.Recoverer)
	router.Post("/orders", func(w http.ResponseWriter, _ *http.Request) {
		runs.Add(1)
		fmt.Fprint(w, `{"items":[{"id":1}`)
		panic("bug")
	})
	s := serve(t, protocols[0], idemhttp.Middleware(newGuard(t, memstore.New()))(router))
	s.send("POST /orders", "k", "")
	s.send("POST /orders", "k", "").want(t, 500, "panicked")
	wantEqual(t, "runs", runs.Load(), 1)
}

func TestAnyPanicIsSeenInsideChisRecoverer(t *testing.T) {
	var runs atomic.Int32
	router, once := chi.NewRouter(), idemhttp.Middleware(newGuard(t, memstore.New()))
	router.Use(chimiddleware.RequestLogger(&chimiddleware.DefaultLogFormatter{Logger: log.New(io.Discard, "", 0)}), chimiddleware.Recoverer)
	router.Use(authenticate, once)
	router.Post("/orders", func(w http.ResponseWriter, r *http.Request) {
		counted(&runs, 201)(w, r)
		panic("bug")
	})
	s := serve(t, protocols[0], router)
	s.send("POST /orders", "k", "").want(t, 201, "run 1")
	s.send("POST /orders", "k", "").want(t, 500, "OUTCOME_UNKNOWN")
	wantEqual(t, "runs", runs.Load(), 1)
}

func TestCompressedJSONIsWholeAfterAnErrorOfGins(t *testing.T) {
	var runs atomic.Int32
	engine := gin.Default()
	engine.POST("/orders", func(c *gin.Context) {
		_ = c.Error(io.EOF)
		c.Header("Content-Encoding", "gzip")
		w := gzip.NewWriter(c.Writer)
		fmt.Fprintf(w, `{"run":%d}`, runs.Add(1))
		_ = w.Close()
	})
	s := serve(t, protocols[0], idemhttp.Middleware(newGuard(t, memstore.New()))(engine))
	for range 2 {
		s.send("POST /orders", "k", "").want(t, 200, "")
	}
	wantEqual(t, "runs", runs.Load(), 1)
}

func TestARoutersRedirectIsFollowed(t *testing.T) {
	for _, c := range []struct{ router, route, asked string }{
		{"ServeMux", "/orders/", "/orders"}, {"ServeMux", "/orders", "//orders"}, {"gin", "/orders", "/orders/"}, {"gin", "/orders/", "/orders"},
		{"gin with middleware", "/orders", "/orders/"}, {"gin in a ServeMux", "/orders", "/orders/"},
		{"ServeMux in chi", "/orders/", "/orders"}, {"echo with Pre", "/orders", "/orders/"},
	} {
		t.Run(c.router+" "+c.asked, func(t *testing.T) {
			var runs atomic.Int32
			once, pay := idemhttp.Middleware(newGuard(t, memstore.New())), counted(&runs, 201)
			engine, e, mux, router := usual{timeout: true}.gin(), echo.New(), http.NewServeMux(), chi.NewRouter()
			engine.POST(c.route, gin.WrapF(pay))
			e.Pre(echomiddleware.RemoveTrailingSlashWithConfig(echomiddleware.TrailingSlashConfig{RedirectCode: 308}))
			e.POST(c.route, echo.WrapHandler(pay))
			mux.Handle(c.route, pay)
			router.Mount("/", mux)
			routers := documented(once, c.route, pay)
			routers["gin with middleware"], routers["gin in a ServeMux"] = once(engine), once(mounted(engine))
			routers["ServeMux in chi"], routers["echo with Pre"] = once(router), once(e)

			s := serve(t, protocols[0], routers[c.router])
			for _, path := range []string{c.asked, c.asked, c.route} {
				s.send("POST "+path+"?b=1&a=2", "k", "order").want(t, 201, "run 1")
			}
		})
	}
}

func mounted(h http.Handler) http.Handler {
	mux := http.NewServeMux()
	mux.Handle("/", h)
	return mux
}

func TestAHandlersRedirectIsAnAnswer(t *testing.T) {
	for _, place := range placements {
		for name, u := range map[string]usual{"bare": {}, "timeout": {timeout: true}} {
			for _, code := range []int{307, 308} {
				t.Run(fmt.Sprint(place.name, "/", name, "/", code), func(t *testing.T) {
					var runs atomic.Int32
					s := serve(t, protocols[0], place.build(idemhttp.Middleware(newGuard(t, memstore.New())), app{
						func(w http.ResponseWriter, r *http.Request) { runs.Add(1); http.Redirect(w, r, "/orders/7/", code) },
						func(c *gin.Context) { runs.Add(1); c.Redirect(code, "/orders/7/") },
						func(c echo.Context) error { runs.Add(1); return c.Redirect(code, "/orders/7/") },
					}, u))
					s.Client().CheckRedirect = func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse }
					for range 2 {
						s.send("POST /orders/7", "k", "").want(t, code, "")
					}
					wantEqual(t, "runs", runs.Load(), 1)
				})
			}
		}
	}
}

func TestAStoredRedirectDoesNotLoop(t *testing.T) {
	var runs atomic.Int32
	effect := func(next http.Handler) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { runs.Add(1); next.ServeHTTP(w, r) })
	}
	mux, engine, chain, router, e := http.NewServeMux(), gin.New(), gin.New(), chi.NewRouter(), echo.New()
	mux.Handle("/orders/", counted(&runs, 201))
	engine.POST("/orders/", gin.WrapF(counted(&runs, 201)))
	chain.POST("/*any", func(*gin.Context) { runs.Add(1) }, gin.WrapH(mux))
	router.With(effect).Mount("/", mux)
	e.Pre(echo.WrapMiddleware(effect), echomiddleware.AddTrailingSlashWithConfig(echomiddleware.TrailingSlashConfig{RedirectCode: 308}))
	for name, h := range map[string]http.Handler{
		"ServeMux": effect(mux), "gin": effect(engine), "gin's chain": chain, "chi": router, "echo": e,
		"a handler, to its own path": effect(http.RedirectHandler("/orders?a=2&b=1", http.StatusTemporaryRedirect)),
		"a handler, to a whole URL": effect(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			http.Redirect(w, r, "http://"+r.Host+"/orders/?"+r.URL.RawQuery, http.StatusPermanentRedirect)
		})),
	} {
		t.Run(name, func(t *testing.T) {
			runs.Store(0)
			s := serve(t, protocols[0], idemhttp.Middleware(newGuard(t, memstore.New()))(h))
			for range 2 {
				s.send("POST /orders?b=1&a=2", "k", "order").want(t, 422, "put the middleware directly around the router")
			}
			wantEqual(t, "runs", runs.Load(), 1)
		})
	}
}

func TestASecondGuardFreesNoKeyAfterAnEffect(t *testing.T) {
	var runs atomic.Int32
	once := idemhttp.Middleware(newGuard(t, memstore.New()))
	inner, engine := once(counted(&runs, 201)), gin.New()
	engine.POST("/orders", func(*gin.Context) { runs.Add(1) }, gin.WrapH(inner))
	for name, h := range map[string]http.Handler{
		"handler": http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { runs.Add(1); inner.ServeHTTP(w, r) }), "gin": engine,
	} {
		s := serve(t, protocols[0], once(h))
		for range 2 {
			s.send("POST /orders", name, "").want(t, 500, "two guards")
		}
		wantEqual(t, "runs behind "+name, runs.Swap(0), 1)
	}
}

func TestAPartOfABatchDoesNotFreeTheBatchsKey(t *testing.T) {
	var runs atomic.Int32
	mux := http.NewServeMux()
	mux.Handle("/pay", counted(&runs, 200))
	mux.HandleFunc("/busy", func(_ http.ResponseWriter, r *http.Request) { idemhttp.NotExecuted(r) })
	mux.HandleFunc("/batch", func(w http.ResponseWriter, r *http.Request) {
		for _, path := range []string{"/pay", "/busy"} {
			part, _ := http.NewRequestWithContext(r.Context(), http.MethodPost, path, nil)
			mux.ServeHTTP(w, part)
		}
	})
	s := serve(t, protocols[0], idemhttp.Middleware(newGuard(t, memstore.New()))(mux))
	for range 2 {
		s.send("POST /batch", "k", "").want(t, 200, "run 1")
	}
}

func TestPathValuesAreRightOrTheCallFails(t *testing.T) {
	for _, place := range placements {
		readers := map[string]func(*http.Request) string{"PathValue": func(r *http.Request) string { return r.PathValue("id") }}
		if strings.HasPrefix(place.name, "chi") {
			readers["URLParam"] = func(r *http.Request) string { return chi.URLParam(r, "id") }
		}
		for name, id := range readers {
			t.Run(place.name+"/"+name+"/key", func(t *testing.T) {
				var runs atomic.Int32
				once := idemhttp.Middleware(newGuard(t, memstore.New()), idemhttp.WithKeyFunc(func(r *http.Request) (string, error) { return id(r), nil }))
				s := serve(t, protocols[0], place.build(once, plainApp(counted(&runs, 201)), usual{}))
				for range 2 {
					if got := s.send("POST /orders/7", "", ""); place.pathValues {
						got.want(t, 201, "run 1")
					} else {
						got.want(t, 500, "has read a path value")
						wantEqual(t, "runs", runs.Load(), 0)
					}
				}
			})
			t.Run(place.name+"/"+name+"/reconciler", func(t *testing.T) {
				var runs atomic.Int32
				var logged atomic.Value
				guard := newGuard(t, memstore.New(), idempotency.WithObserver(func(_ context.Context, e idempotency.Event) { logged.Store(fmt.Sprint(e.Err)) }))
				once := idemhttp.Middleware(guard, idemhttp.WithPolicy(idempotency.WithWait(0),
					idempotency.WithReconcile(func(_ context.Context, r *http.Request) (idempotency.Verdict, error) {
						if id(r) != "7" {
							return idempotency.NothingHappened(), nil
						}
						return idempotency.Succeeded(idemhttp.Response{Body: []byte("found")}), nil
					})))
				s := serve(t, protocols[0], place.build(once, plainApp(counted(&runs, 502)), usual{}))
				s.send("POST /orders/7", "k", "").want(t, 502, "run 1")
				if got := s.send("POST /orders/7", "k", ""); place.pathValues {
					got.want(t, 200, "found")
				} else {
					got.want(t, 500, "OUTCOME_UNKNOWN")
					wantEqual(t, "the cause is logged", strings.Contains(logged.Load().(string), "has read a path value"), true)
				}
				wantEqual(t, "runs", runs.Load(), 1)
			})
		}
	}
}

func TestAKeyFunctionThatReadsNoPathValueWorksEverywhere(t *testing.T) {
	for _, place := range placements {
		t.Run(place.name, func(t *testing.T) {
			var runs atomic.Int32
			once := idemhttp.Middleware(newGuard(t, memstore.New()), idemhttp.WithKeyFunc(func(r *http.Request) (string, error) {
				if r.URL.RawQuery != "" {
					panic("bug")
				}
				return r.Clone(r.Context()).URL.Path, nil
			}))
			s := serve(t, protocols[0], place.build(once, plainApp(counted(&runs, 201)), usual{}))
			s.send("POST /orders/7", "", "").want(t, 201, "run 1")
			s.send("POST /orders/7", "", "").want(t, 201, "run 1")
			s.send("POST /orders/7?panic", "", "").want(t, 0, "")
		})
	}
}

func TestAGinContextLeadsToItsCall(t *testing.T) {
	for name, contextOf := range map[string]func(*gin.Context) context.Context{
		"itself":  func(c *gin.Context) context.Context { return c },
		"a copy":  func(c *gin.Context) context.Context { return c.Copy() },
		"derived": func(c *gin.Context) context.Context { return context.WithoutCancel(c) },
	} {
		t.Run(name, func(t *testing.T) {
			var charges atomic.Int32
			engine := gin.Default()
			engine.POST("/orders", func(c *gin.Context) {
				ctx := contextOf(c)
				n, err := idempotency.Step(ctx, "charge", func(context.Context) (int32, error) { return charges.Add(1), nil })
				call, keyed := idempotency.FromContext(ctx)
				if err != nil || call.Attempt == 1 {
					c.Status(http.StatusServiceUnavailable)
					return
				}
				err = idempotency.Complete(ctx, refusingTx{}, idemhttp.Response{})
				if keyed && errors.Is(err, io.ErrClosedPipe) { // it has reached the transaction
					c.Status(http.StatusBadGateway)
				}
				_, _ = fmt.Fprint(c.Writer, "charge ", n, ", key ", call.Key, ", failed ", err != nil)
			})
			s := serve(t, protocols[0], idemhttp.Middleware(newGuard(t, memstore.New(), idempotency.WithRerun()))(engine))
			s.send("POST /orders", "k", "").want(t, 503, "")
			s.send("POST /orders", "k", "").want(t, 502, "charge 1, key k, failed true")
			s.send("POST /orders", "", "").want(t, 200, "charge 2, key , failed false")
		})
	}
}

type refusingTx struct{ store.Tx }

func (refusingTx) Complete(context.Context, store.ID, store.Token, []byte, time.Duration) error {
	return io.ErrClosedPipe
}

func TestGinsHookIsNoRouteForCallers(t *testing.T) {
	var runs atomic.Int32
	once := idemhttp.Middleware(newGuard(t, memstore.New()))
	engine := gin.Default()
	once(engine) // An engine may be wrapped twice, and get routes afterwards.
	s := serve(t, protocols[0], once(engine))
	engine.POST("/orders", gin.WrapF(counted(&runs, 201)))
	s.send("IDEMHTTP /idemhttp", "", "").want(t, 404, "")
	s.send("IDEMHTTP /idemhttp", "k", "").want(t, 404, "")
	s.send("POST /orders", "l", "").want(t, 201, "run 1")
}

// The line of docs/http.md for a route of echo's.
func TestEchosErrorsAreStoredIfTheyAreWrittenInTime(t *testing.T) {
	var runs atomic.Int32
	once, e := idemhttp.Middleware(newGuard(t, memstore.New())), usual{recovery: true}.echo()
	pay := func(echo.Context) error { return echo.NewHTTPError(402, fmt.Sprint("run ", runs.Add(1))) }
	e.POST("/orders/:id", pay, echo.WrapMiddleware(once), func(next echo.HandlerFunc) echo.HandlerFunc {
		return func(c echo.Context) error {
			if err := next(c); err != nil {
				c.Error(err) // writes it now, inside the guard
			}
			return nil
		}
	})
	s := serve(t, protocols[0], e)
	for range 2 {
		s.send("POST /orders/7", "k", "").want(t, 402, "run 1")
	}
}

func TestAPanicOrATimeoutIsNotARetryableCode(t *testing.T) {
	var runs atomic.Int32
	once := func() middleware {
		return idemhttp.Middleware(newGuard(t, memstore.New(), idempotency.WithRetryableCodes(codes.Internal, codes.Unavailable)))
	}
	for _, place := range placements {
		s := serve(t, protocols[0], place.build(once(), plainApp(func(http.ResponseWriter, *http.Request) { runs.Add(1); panic("bug") }), usual{recovery: true}))
		for range 2 {
			s.send("POST /orders/7", "k", "").want(t, 500, "")
		}
		if n := runs.Swap(0); n != 1 {
			t.Errorf("%s: %d runs", place.name, n)
		}
	}

	// The handler makes the timeout fire, once it has had its effect.
	type cancelKey struct{}
	timed := http.TimeoutHandler(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		runs.Add(1)
		r.Context().Value(cancelKey{}).(context.CancelFunc)()
		<-t.Context().Done()
	}), time.Hour, "")
	s := serve(t, protocols[0], once()(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		ctx, cancel := context.WithCancel(r.Context())
		defer cancel()
		timed.ServeHTTP(w, r.WithContext(context.WithValue(ctx, cancelKey{}, cancel)))
	})))
	s.send("POST /orders", "k", "").want(t, 503, "")
	s.send("POST /orders", "k", "").want(t, 500, "OUTCOME_UNKNOWN")
	wantEqual(t, "runs behind a timeout", runs.Load(), 1)
}
