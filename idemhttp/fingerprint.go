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
	"slices"
	"strings"
	"sync"

	"github.com/idempotency/idempotency/internal/envelope"
	"github.com/idempotency/idempotency/internal/fingerprint"
)

const maxPooled = 1 << 20

var buffers = sync.Pool{New: func() any { return new([]byte) }}

// digestOf hashes what a request means, or only its route. Digests are stored, so
// a change here gets the retries of an earlier release's requests refused.
func digestOf(r *http.Request, body []byte, routeOnly bool) fingerprint.Digest {
	buf := buffers.Get().(*[]byte)
	defer buffers.Put(buf)

	// RequestURI is the whole path, even behind http.StripPrefix.
	target := r.RequestURI
	if target == "" {
		target = r.URL.RequestURI()
	}
	path, query, _ := strings.Cut(target, "?")
	b := appendTexts((*buf)[:0], r.Method, hostName(r.Host), path)
	if !routeOnly {
		b = appendTexts(b, query, strings.Join(r.Header["Content-Encoding"], ","))
		b = appendBody(b, strings.Join(r.Header["Content-Type"], ","), body)
	}
	if cap(b) <= maxPooled {
		*buf = b
	}
	sum := sha256.Sum256(b)
	return fingerprint.Digest(sum[:])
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

// appendBody compares a body byte for byte unless it is well-formed JSON or a
// well-formed multipart form.
func appendBody(b []byte, contentType string, body []byte) []byte {
	mediaType, _, _ := strings.Cut(contentType, ";")
	mediaType = strings.ToLower(strings.TrimSpace(mediaType))
	switch {
	case mediaType == "application/json" || strings.HasSuffix(mediaType, "+json"):
		if b, ok := appendJSON(appendTexts(b, "json", contentType), body); ok {
			return b
		}
	case mediaType == "multipart/form-data":
		if b, ok := appendForm(appendTexts(b, "form"), contentType, body); ok {
			return b
		}
	}
	sum := sha256.Sum256(body)
	return append(appendTexts(b, "bytes", contentType), sum[:]...)
}

// appendForm appends each part's headers and the hash of its content, in order.
func appendForm(b []byte, contentType string, body []byte) (_ []byte, ok bool) {
	_, params, err := mime.ParseMediaType(contentType)
	boundary := params["boundary"]
	if err != nil || !bytes.HasSuffix(bytes.TrimRight(body, "\r\n"), []byte("--"+boundary+"--")) {
		return nil, false
	}
	delete(params, "boundary")
	b = appendTexts(b, mime.FormatMediaType("multipart/form-data", params))

	form, content, scratch := multipart.NewReader(bytes.NewReader(body), boundary), sha256.New(), make([]byte, 4<<10)
	for {
		part, err := form.NextRawPart()
		if err != nil {
			return b, err == io.EOF // a wrapped one is a form that was cut short
		}
		for _, name := range slices.Sorted(maps.Keys(part.Header)) {
			for _, value := range part.Header[name] {
				b = appendTexts(append(b, 'h'), name, value)
			}
		}
		content.Reset()
		if _, err := io.CopyBuffer(content, part, scratch); err != nil {
			return nil, false
		}
		b = content.Sum(append(b, 'c'))
	}
}
