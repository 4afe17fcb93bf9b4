package integration

import (
	"context"
	"io"
	"net/http"
	"time"

	gingzip "github.com/gin-contrib/gzip"
	"github.com/gin-gonic/gin"
	"github.com/go-chi/chi/v5"
	chimiddleware "github.com/go-chi/chi/v5/middleware"
	"github.com/labstack/echo/v4"
	echomiddleware "github.com/labstack/echo/v4/middleware"
	"go.opentelemetry.io/contrib/instrumentation/net/http/otelhttp"
)

func init() {
	gin.SetMode(gin.ReleaseMode)
	gin.DefaultWriter, gin.DefaultErrorWriter = io.Discard, io.Discard
}

type middleware = func(http.Handler) http.Handler

// app is the route POST /orders/{id}, as each router's users write it.
type app struct {
	plain http.HandlerFunc
	gin   gin.HandlerFunc
	echo  echo.HandlerFunc
}

// usual says which of the usual middleware a router has. Each router uses its own, if it has one.
type usual struct{ recovery, compression, timeout, otel bool }

// placement is a router, and a place in it for the guard's middleware, which is called once.
type placement struct {
	name  string
	build func(once middleware, a app, u usual) http.Handler
	// asRouters says that the guard runs as gin's or echo's own middleware, and cannot tell a
	// handler that has written nothing from one whose response is still to come.
	asRouters bool
	// indirect says that other middleware keeps the guard from watching gin's or echo's recovery.
	indirect bool
	// pathValues says that a key function and a reconciler have them.
	pathValues bool
}

var placements = []placement{
	{name: "ServeMux/around", pathValues: true, build: func(once middleware, a app, u usual) http.Handler {
		return u.around(once(newMux(a.plain)))
	}},
	{name: "ServeMux/around its middleware", build: func(once middleware, a app, u usual) http.Handler {
		return once(u.around(opaque(newMux(a.plain))))
	}},
	{name: "ServeMux/around nested", pathValues: true, build: func(once middleware, a app, u usual) http.Handler {
		mux := http.NewServeMux()
		mux.Handle("/", newMux(a.plain))
		return u.around(once(mux))
	}},
	{name: "ServeMux/route", pathValues: true, build: func(once middleware, a app, u usual) http.Handler {
		return u.around(newMux(once(a.plain)))
	}},

	{name: "chi/around", build: func(once middleware, a app, u usual) http.Handler {
		r := u.chi()
		r.Post("/orders/{id}", a.plain)
		return u.traced(once(r))
	}},
	{name: "chi/Use", build: func(once middleware, a app, u usual) http.Handler {
		r := u.chi()
		r.Use(once)
		r.Post("/orders/{id}", a.plain)
		return u.traced(r)
	}},
	{name: "chi/Use in a subrouter", build: func(once middleware, a app, u usual) http.Handler {
		r := u.chi()
		r.Route("/orders", func(r chi.Router) {
			r.Use(once)
			r.Post("/{id}", a.plain)
		})
		return u.traced(r)
	}},
	{name: "chi/With", pathValues: true, build: func(once middleware, a app, u usual) http.Handler {
		r := u.chi()
		r.With(once).Post("/orders/{id}", a.plain)
		return u.traced(r)
	}},

	{name: "gin/around", build: func(once middleware, a app, u usual) http.Handler {
		engine := u.gin()
		engine.POST("/orders/:id", a.gin)
		return u.traced(once(engine))
	}},
	{name: "gin/around its middleware", indirect: true, build: func(once middleware, a app, u usual) http.Handler {
		engine := u.gin()
		engine.POST("/orders/:id", a.gin)
		return once(u.traced(opaque(engine)))
	}},
	{name: "gin/Use", asRouters: true, build: func(once middleware, a app, u usual) http.Handler {
		engine := u.gin()
		engine.Use(ginMiddleware(once))
		engine.POST("/orders/:id", a.gin)
		return u.traced(engine)
	}},
	{name: "gin/WrapH", build: func(once middleware, a app, u usual) http.Handler {
		engine := u.gin()
		engine.POST("/orders/:id", gin.WrapH(once(a.plain)))
		return u.traced(engine)
	}},

	{name: "echo/around", build: func(once middleware, a app, u usual) http.Handler {
		e := u.echo()
		e.POST("/orders/:id", a.echo)
		return u.traced(once(e))
	}},
	{name: "echo/around its middleware", indirect: true, build: func(once middleware, a app, u usual) http.Handler {
		e := u.echo()
		e.POST("/orders/:id", a.echo)
		return once(u.traced(opaque(e)))
	}},
	{name: "echo/Pre", asRouters: true, indirect: true, build: func(once middleware, a app, u usual) http.Handler {
		e := u.echo()
		e.Pre(echo.WrapMiddleware(once))
		e.POST("/orders/:id", a.echo)
		return u.traced(e)
	}},
	{name: "echo/Use", asRouters: true, build: func(once middleware, a app, u usual) http.Handler {
		e := u.echo()
		e.Use(echo.WrapMiddleware(once))
		e.POST("/orders/:id", a.echo)
		return u.traced(e)
	}},
	{name: "echo/route", asRouters: true, build: func(once middleware, a app, u usual) http.Handler {
		e := u.echo()
		e.POST("/orders/:id", a.echo, echo.WrapMiddleware(once))
		return u.traced(e)
	}},
	{name: "echo/WrapHandler", build: func(once middleware, a app, u usual) http.Handler {
		e := u.echo()
		e.POST("/orders/:id", echo.WrapHandler(once(a.plain)))
		return u.traced(e)
	}},
}

func newMux(h http.Handler) *http.ServeMux {
	mux := http.NewServeMux()
	mux.Handle("POST /orders/{id}", h)
	return mux
}

// opaque is a user's middleware, which hides what kind of handler h is.
func opaque(h http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { h.ServeHTTP(w, r) })
}

func (u usual) traced(h http.Handler) http.Handler {
	if u.otel {
		return otelhttp.NewHandler(h, "orders")
	}
	return h
}

// around is for ServeMux, which has no middleware of its own.
func (u usual) around(h http.Handler) http.Handler {
	if u.timeout {
		h = http.TimeoutHandler(h, time.Hour, "")
	}
	if u.compression {
		h = chimiddleware.Compress(1)(h)
	}
	if u.recovery {
		h = quietRecoverer(h)
	}
	return u.traced(h)
}

// quietRecoverer is chi's, which would otherwise print each panic.
func quietRecoverer(h http.Handler) http.Handler {
	h = chimiddleware.Recoverer(h)
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		h.ServeHTTP(w, chimiddleware.WithLogEntry(r, noLog{}))
	})
}

type noLog struct{}

func (noLog) Write(int, int, http.Header, time.Duration, any) {}
func (noLog) Panic(any, []byte)                               {}

func (u usual) chi() *chi.Mux {
	r := chi.NewRouter()
	if u.recovery {
		r.Use(quietRecoverer)
	}
	if u.compression {
		r.Use(chimiddleware.Compress(1))
	}
	if u.timeout {
		r.Use(chimiddleware.Timeout(time.Hour))
	}
	return r
}

func (u usual) gin() *gin.Engine {
	engine := gin.New()
	if u.recovery {
		engine = gin.Default()
	}
	if u.compression {
		engine.Use(gingzip.Gzip(gingzip.BestSpeed))
	}
	if u.timeout {
		engine.Use(func(c *gin.Context) {
			ctx, cancel := context.WithTimeout(c.Request.Context(), time.Hour)
			defer cancel()
			c.Request = c.Request.WithContext(ctx)
			c.Next()
		})
	}
	engine.HandleMethodNotAllowed = true
	return engine
}

func (u usual) echo() *echo.Echo {
	e := echo.New()
	e.Logger.SetOutput(io.Discard)
	if u.recovery {
		e.Use(echomiddleware.Recover())
	}
	if u.compression {
		e.Use(echomiddleware.GzipWithConfig(echomiddleware.GzipConfig{Level: 1}))
	}
	if u.timeout {
		e.Use(echomiddleware.ContextTimeout(time.Hour))
	}
	return e
}

// ginMiddleware is the adapter that gin's users write, since gin has none.
func ginMiddleware(m middleware) gin.HandlerFunc {
	return func(c *gin.Context) {
		outer := c.Writer
		defer func() { c.Writer = outer }()
		m(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			c.Request = r
			if w != http.ResponseWriter(outer) {
				c.Writer = ginWriter{outer, w}
			}
			c.Next()
		})).ServeHTTP(outer, c.Request)
		c.Abort()
	}
}

type ginWriter struct {
	gin.ResponseWriter
	to http.ResponseWriter
}

func (w ginWriter) Header() http.Header               { return w.to.Header() }
func (w ginWriter) WriteHeader(code int)              { w.to.WriteHeader(code) }
func (w ginWriter) WriteHeaderNow()                   {}
func (w ginWriter) Write(b []byte) (int, error)       { return w.to.Write(b) }
func (w ginWriter) WriteString(s string) (int, error) { return io.WriteString(w.to, s) }
func (w ginWriter) Flush()                            { _ = http.NewResponseController(w.to).Flush() }
