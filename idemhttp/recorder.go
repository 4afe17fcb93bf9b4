package idemhttp

import (
	"bufio"
	"bytes"
	"cmp"
	"compress/gzip"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"slices"
	"strconv"
	"strings"

	"github.com/felixge/httpsnoop"
	"google.golang.org/grpc/metadata"

	"github.com/idempotency/idempotency/internal/wire"
)

// A stored header replaces what outer middleware has set under its name, unless
// the name has one of these prefixes. So a replay gets that middleware's fresh
// values, such as a request id, and not those of the first response.
const (
	addPrefix   = ":add-"   // the values go after the middleware's
	clearPrefix = ":clear-" // there are none
)

var errHijack = fmt.Errorf("idempotency: a request that has a key cannot be hijacked, since its response is stored: %w", http.ErrNotSupported)

// recorder is the writer that a handler sees. It holds the response back until that is
// known to be the answer, or has outgrown what can be stored.
type recorder struct {
	real        http.ResponseWriter
	limit       int
	outer, live http.Header // the real writer's, and the handler's
	code        int         // 0 until the handler writes
	// started says that the status and the headers can no longer change. A lazy writer, as
	// gin's is, starts with the body and not at WriteHeader.
	started, lazy   bool
	header, trailer metadata.MD // as of the start, and of the handler's return
	body            bytes.Buffer
	size            int64  // of all that the handler has written
	length          string // its Content-Length, as of the start
	flushed         bool

	writer      frames // the code that has written
	lateFailure bool   // a 5xx came after the status, as it does from chi's recovery

	// sent says that the response so far has gone to the real writer, as the rest will.
	// released says that the real writer's headers are in use too.
	sent, released bool
}

func (rec *recorder) open(w http.ResponseWriter, limit int) http.ResponseWriter {
	rec.real, rec.limit, rec.outer, rec.live = w, limit, w.Header(), w.Header().Clone()
	_, rec.lazy = w.(interface{ WriteHeaderNow() })
	return rec
}

func (rec *recorder) status() int { return cmp.Or(rec.code, http.StatusOK) }

// isBreakage reports whether the status leaves it open what the handler has done.
func (rec *recorder) isBreakage() bool { return wire.Breakage.Has(wire.CodeOfHTTP(rec.status())) }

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
	switch {
	case code < 0 && rec.lazy: // gin's Redirect passes -1, which its own writer ignores.
	case code < 100 || code > 999:
		panic(fmt.Sprintf("idempotency: %d is not an HTTP status", code)) // as net/http would, but before it is stored
	case rec.started: // chi's timeout sends its 504 even after a whole response.
		rec.lateFailure = rec.lateFailure || code >= http.StatusInternalServerError && code != http.StatusGatewayTimeout
	case code >= http.StatusOK:
		rec.code = code
		if !rec.lazy || rec.released {
			rec.start()
		}
	}
}

func (rec *recorder) start() {
	if rec.started {
		return
	}
	rec.started, rec.code = true, rec.status()
	if rec.released {
		rec.real.WriteHeader(rec.code)
	} else {
		rec.header, rec.length, rec.writer = rec.changes(), rec.live.Get("Content-Length"), writerFrames()
	}
}

// isShort reports whether the body has fewer bytes than Content-Length says.
func (rec *recorder) isShort() bool {
	if rec.length == "" || !bodyAllowed(rec.code) {
		return false
	}
	n, _ := strconv.ParseInt(rec.length, 10, 64)
	return rec.size < n
}

// hasWholeJSON reports whether the body is valid JSON, which may be compressed.
func (rec *recorder) hasWholeJSON() bool {
	body := rec.body.Bytes()
	if plain, err := gzip.NewReader(bytes.NewReader(body)); err == nil {
		if body, err = io.ReadAll(plain); err != nil {
			return false
		}
	}
	return json.Valid(body)
}

// hasCutJSON reports whether the body begins a JSON object or array, and ends inside it.
func (rec *recorder) hasCutJSON() bool {
	body := bytes.TrimSpace(rec.body.Bytes())
	return len(body) > 0 && (body[0] == '{' || body[0] == '[') && !json.Valid(body) &&
		errors.Is(json.NewDecoder(bytes.NewReader(body)).Decode(new(json.RawMessage)), io.ErrUnexpectedEOF)
}

func bodyAllowed(code int) bool {
	return code != http.StatusNoContent && code != http.StatusNotModified
}

func (rec *recorder) Write(b []byte) (int, error) {
	if rec.writer&recovery != 0 { // which may be adding its own message
		rec.writer |= writerFrames() & panicking
	}
	rec.start()
	if !bodyAllowed(rec.code) && len(b) > 0 {
		return 0, http.ErrBodyNotAllowed
	}
	rec.size += int64(len(b))
	if !rec.sent && rec.size > int64(rec.limit) {
		rec.send()
	}
	if rec.sent {
		return rec.real.Write(b)
	}
	return rec.body.Write(b)
}

func (rec *recorder) ReadFrom(src io.Reader) (int64, error) {
	rec.start()
	return io.Copy(struct{ io.Writer }{rec}, src) // which hides this method
}

func (rec *recorder) Flush() { _ = rec.FlushError() }

func (rec *recorder) FlushError() error {
	rec.start()
	rec.flushed = true
	if rec.sent {
		return http.NewResponseController(rec.real).Flush()
	}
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
func (rec *recorder) finish() {
	rec.header = rec.headerSoFar()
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
}

// send passes on what has been held back.
func (rec *recorder) send() {
	write(rec.real, rec.code, rec.header, rec.trailer, rec.body.Bytes())
	rec.sent, rec.body = true, bytes.Buffer{}
	if rec.flushed {
		rec.Flush()
	}
}

// release gives the caller the handler's own response. It follows finish. Whatever is
// written afterwards goes straight through, such as the error that echo writes last.
func (rec *recorder) release() {
	if rec.sent {
		write(rec.real, 0, nil, rec.trailer, nil)
	} else {
		rec.send()
	}
	rec.released, rec.live = true, rec.outer
}

func (rec *recorder) headerSoFar() metadata.MD {
	if !rec.started {
		return rec.changes()
	}
	return rec.header
}

// write gives w a recorded response, or a part of one. A code of 0 is left out.
func write(w http.ResponseWriter, code int, header, trailer metadata.MD, body []byte) {
	h := w.Header()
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
	if code != 0 {
		w.WriteHeader(code)
	}
	if len(body) > 0 {
		_, _ = w.Write(body) // the caller may have left
	}
	for name := range trailer {
		delete(h, name) // or net/http would send the header's values as trailers too
	}
}
