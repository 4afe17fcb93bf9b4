package idemhttp

import (
	"bytes"
	"crypto/sha256"
	"io"
	"maps"
	"mime"
	"mime/multipart"
	"net/http"
	"net/netip"
	"net/url"
	"path"
	"slices"
	"strings"
	"sync"

	"github.com/idempotency/idempotency/internal/envelope"
	"github.com/idempotency/idempotency/internal/fingerprint"
)

const maxPooled = 1 << 20

var buffers = sync.Pool{New: func() any { return new([]byte) }}

// sumOf hashes what a request means, or only its route. One digest is of the request as it
// was sent, and the other of its normal form. A retry matches if either does. Digests are
// stored, so a change here gets the retries of an earlier release's requests refused.
func sumOf(r *http.Request, body []byte, routeOnly bool) fingerprint.Sum {
	// RequestURI is the whole path, even behind http.StripPrefix.
	target := r.RequestURI
	if target == "" {
		target = r.URL.RequestURI()
	}
	var sent parts
	sent.path, sent.query, _ = strings.Cut(target, "?")
	normal := parts{path: normalPath(sent.path), query: normalQuery(sent.query)}

	buf := buffers.Get().(*[]byte)
	defer buffers.Put(buf)
	if !routeOnly {
		sent.body, normal.body = describeBody((*buf)[:0], strings.Join(r.Header["Content-Type"], ","), body)
		if cap(sent.body) <= maxPooled {
			*buf = sent.body
		}
	}
	digest := sent.digest(r)
	if sent.path == normal.path && sent.query == normal.query && bytes.Equal(sent.body, normal.body) {
		return fingerprint.Sum{Sorted: digest, GoOrder: digest}
	}
	return fingerprint.Sum{Sorted: normal.digest(r), GoOrder: digest}
}

// parts is what a request can spell in several ways. body is nil if only the route counts.
type parts struct {
	path, query string
	body        []byte
}

func (p parts) digest(r *http.Request) fingerprint.Digest {
	b := appendTexts(make([]byte, 0, 256), r.Method, hostName(r.Host), p.path)
	if p.body != nil {
		b = appendTexts(b, p.query, strings.Join(r.Header["Content-Encoding"], ","))
	}
	hash := sha256.New()
	hash.Write(b)
	hash.Write(p.body)
	return fingerprint.Digest(hash.Sum(b[:0]))
}

// normalPath drops the scheme and host of an absolute target. It also drops the slashes that
// a router would redirect for, since a retry starts again from the path before the redirect.
func normalPath(target string) string {
	if _, rest, absolute := strings.Cut(target, "://"); absolute && target[0] != '/' {
		_, target, _ = strings.Cut(rest, "/")
		target = "/" + target
	}
	return path.Clean(target)
}

// normalQuery sorts and escapes a well-formed query. The values of one name keep their order.
func normalQuery(query string) string {
	if query == "" {
		return ""
	}
	values, err := url.ParseQuery(query)
	if err != nil {
		return query
	}
	return values.Encode()
}

// hostName leaves out a port or an address, which only says which replica was asked.
func hostName(host string) string {
	name := (&url.URL{Host: host}).Hostname()
	if _, err := netip.ParseAddr(name); err == nil {
		return ""
	}
	return strings.ToLower(name)
}

func appendTexts(b []byte, texts ...string) []byte {
	for _, text := range texts {
		b = envelope.AppendText(b, text)
	}
	return b
}

// describeBody returns what is hashed for a body as it was sent, which it appends to b, and
// for its normal form. Only well-formed JSON and forms are more than their bytes.
func describeBody(b []byte, contentType string, body []byte) (sent, normal []byte) {
	mediaType, _, _ := strings.Cut(contentType, ";")
	mediaType = strings.ToLower(strings.TrimSpace(mediaType))
	switch {
	case mediaType == "application/json" || strings.HasSuffix(mediaType, "+json"):
		if b, ok := appendJSON(appendTexts(b, "json", contentType), body); ok {
			return b, b
		}
	case mediaType == "application/x-www-form-urlencoded":
		return appendBytes(b, contentType, body), appendBytes(nil, contentType, []byte(normalQuery(string(body))))
	case mediaType == "multipart/form-data":
		if formType, fields, ok := readForm(contentType, body); ok {
			sent = appendForm(b, formType, fields)
			slices.SortStableFunc(fields, func(a, b field) int { return strings.Compare(a.name, b.name) })
			return sent, appendForm(nil, formType, fields)
		}
	}
	b = appendBytes(b, contentType, body)
	return b, b
}

func appendBytes(b []byte, contentType string, body []byte) []byte {
	sum := sha256.Sum256(body)
	return append(appendTexts(b, "bytes", contentType), sum[:]...)
}

// field is a part of a multipart form. Its description is its headers and the hash of its content.
type field struct {
	name        string
	description []byte
}

func appendForm(b []byte, formType string, fields []field) []byte {
	b = appendTexts(b, "form", formType)
	for _, f := range fields {
		b = append(b, f.description...)
	}
	return b
}

// readForm returns a multipart form's content type without the boundary, and its parts.
func readForm(contentType string, body []byte) (formType string, fields []field, ok bool) {
	_, params, err := mime.ParseMediaType(contentType)
	boundary := params["boundary"]
	if err != nil || !bytes.HasSuffix(bytes.TrimRight(body, "\r\n"), []byte("--"+boundary+"--")) {
		return "", nil, false
	}
	delete(params, "boundary")

	form, content, scratch := multipart.NewReader(bytes.NewReader(body), boundary), sha256.New(), make([]byte, 4<<10)
	for {
		part, err := form.NextRawPart()
		if err != nil {
			return mime.FormatMediaType("multipart/form-data", params), fields, err == io.EOF // a wrapped one is a form that was cut short
		}
		var b []byte
		for _, name := range slices.Sorted(maps.Keys(part.Header)) {
			for _, value := range part.Header[name] {
				b = appendTexts(append(b, 'h'), name, value)
			}
		}
		content.Reset()
		if _, err := io.CopyBuffer(content, part, scratch); err != nil {
			return "", nil, false
		}
		fields = append(fields, field{part.FormName(), content.Sum(append(b, 'c'))})
	}
}
