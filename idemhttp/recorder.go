package idemhttp

import (
	"bufio"
	"bytes"
	"fmt"
	"io"
	"net"
	"net/http"
	"slices"
	"strings"

	"github.com/felixge/httpsnoop"
	"google.golang.org/grpc/metadata"
)

// A stored header replaces what outer middleware has set under its name, unless
// the name has one of these prefixes. So a replay gets that middleware's fresh
// values, such as a request id, and not those of the first response.
const (
	addPrefix   = ":add-"   // the values go after the middleware's
	clearPrefix = ":clear-" // there are none
)

var errHijack = fmt.Errorf("idempotency: a request that has a key cannot be hijacked, since its response is stored: %w", http.ErrNotSupported)

// recorder is the writer that a handler sees. It holds the response back until that
// is known to be the answer.
type recorder struct {
	real            http.ResponseWriter
	outer, live     http.Header // the real writer's, and the handler's
	code            int
	header, trailer metadata.MD // as of WriteHeader, and of the handler's return
	body            bytes.Buffer
	flushed         bool
}

func (rec *recorder) open(w http.ResponseWriter) http.ResponseWriter {
	rec.real, rec.outer, rec.live = w, w.Header(), w.Header().Clone()
	return rec
}

// Unwrap gives an [http.ResponseController] the connection's other abilities, such
// as deadlines, but no way to write past the recorder.
func (rec *recorder) Unwrap() http.ResponseWriter {
	// A controller would unwrap its way past the hooks, to any method that a writer
	// in between lacks.
	w := rec.real
	for {
		outer, ok := w.(interface{ Unwrap() http.ResponseWriter })
		if !ok {
			break
		}
		w = outer.Unwrap()
	}
	return httpsnoop.Wrap(w, httpsnoop.Hooks{
		Header:      func(httpsnoop.HeaderFunc) httpsnoop.HeaderFunc { return rec.Header },
		WriteHeader: func(httpsnoop.WriteHeaderFunc) httpsnoop.WriteHeaderFunc { return rec.WriteHeader },
		Write:       func(httpsnoop.WriteFunc) httpsnoop.WriteFunc { return rec.Write },
		ReadFrom:    func(httpsnoop.ReadFromFunc) httpsnoop.ReadFromFunc { return rec.ReadFrom },
		Flush:       func(httpsnoop.FlushFunc) httpsnoop.FlushFunc { return rec.Flush },
		FlushError:  func(httpsnoop.FlushErrorFunc) httpsnoop.FlushErrorFunc { return rec.FlushError },
		Hijack:      func(httpsnoop.HijackFunc) httpsnoop.HijackFunc { return rec.Hijack },
	})
}

func (rec *recorder) Header() http.Header { return rec.live }

func (rec *recorder) WriteHeader(code int) {
	if code < 100 || code > 999 {
		panic(fmt.Sprintf("idempotency: %d is not an HTTP status", code)) // as net/http would, but before it is stored
	}
	if rec.code == 0 && code >= http.StatusOK {
		rec.code, rec.header = code, rec.changes()
	}
}

func (rec *recorder) start() { rec.WriteHeader(http.StatusOK) }

func (rec *recorder) Write(b []byte) (int, error) {
	rec.start()
	return rec.body.Write(b)
}

func (rec *recorder) ReadFrom(src io.Reader) (int64, error) {
	rec.start()
	return rec.body.ReadFrom(src)
}

func (rec *recorder) Flush() {
	rec.start()
	rec.flushed = true
}

func (rec *recorder) FlushError() error {
	rec.Flush()
	return nil
}

func (*recorder) Hijack() (net.Conn, *bufio.ReadWriter, error) { return nil, nil, errHijack }

// changes returns what the handler has done to the headers so far.
func (rec *recorder) changes() metadata.MD {
	md := metadata.MD{}
	for name, values := range rec.live {
		switch before := rec.outer[name]; {
		case isGuards(name), strings.HasPrefix(name, http.TrailerPrefix):
		case len(values) == 0: // which stops net/http from adding its own
			md[clearPrefix+name] = []string{""}
		case len(before) == 0 || len(values) < len(before) || !slices.Equal(values[:len(before)], before):
			md[name] = slices.Clone(values)
		case len(values) > len(before):
			md[addPrefix+name] = slices.Clone(values[len(before):])
		}
	}
	for name := range rec.outer {
		if _, kept := rec.live[name]; !kept {
			md[clearPrefix+name] = []string{""}
		}
	}
	return md
}

// finish is called when the handler has returned.
func (rec *recorder) finish() (code int, body []byte) {
	rec.start()
	add := func(name string, values []string) {
		if rec.trailer == nil {
			rec.trailer = metadata.MD{}
		}
		rec.trailer[name] = append(rec.trailer[name], values...)
	}
	for _, declared := range rec.live["Trailer"] {
		for name := range strings.SplitSeq(declared, ",") {
			add(http.CanonicalHeaderKey(strings.TrimSpace(name)), rec.live.Values(strings.TrimSpace(name)))
		}
	}
	for name, values := range rec.live {
		if name, ok := strings.CutPrefix(name, http.TrailerPrefix); ok {
			add(name, values)
		}
	}
	return rec.code, rec.body.Bytes()
}

func (rec *recorder) headerSoFar() metadata.MD {
	if rec.code == 0 {
		return rec.changes()
	}
	return rec.header
}

// apply makes recorded changes to the real writer's headers.
func apply(h http.Header, header, trailer metadata.MD) {
	for name, values := range header {
		if added, ok := strings.CutPrefix(name, addPrefix); ok {
			h[added] = slices.Concat(h[added], values)
		} else if cleared, ok := strings.CutPrefix(name, clearPrefix); ok {
			h[cleared] = nil
		} else if !isGuards(name) {
			h[name] = slices.Clone(values)
		}
	}
	for name, values := range trailer {
		if !isGuards(name) {
			h[http.TrailerPrefix+name] = slices.Clone(values)
		}
	}
}
