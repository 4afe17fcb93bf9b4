package wire

import (
	"context"
	"errors"
	"net/http"
	"strings"
	"time"

	"google.golang.org/grpc/metadata"
)

// Headers is what a caller has sent beside its request.
type Headers interface {
	// Values returns a copy of the values under a name, which is in lower case.
	Values(name string) []string
	// Age returns how long ago the caller says that it first sent its key, if it does.
	Age() (age time.Duration, given bool, _ error)
}

// Metadata returns the incoming gRPC metadata of ctx.
func Metadata(ctx context.Context) Headers { return incomingMetadata{ctx} }

type incomingMetadata struct{ ctx context.Context }

func (m incomingMetadata) Values(name string) []string {
	return metadata.ValueFromIncomingContext(m.ctx, name)
}

func (m incomingMetadata) Age() (time.Duration, bool, error) {
	values := m.Values(AgeHeader)
	age, err := ParseAge(values)
	return age, len(values) > 0, err
}

// HTTPHeaders is the [Headers] of an HTTP request.
type HTTPHeaders http.Header

// Values implements [Headers]. It finds a name in any letter case, as a request that is
// made in process may have it.
func (h HTTPHeaders) Values(name string) (values []string) {
	for sent, more := range h {
		if strings.EqualFold(sent, name) {
			values = append(values, more...)
		}
	}
	return values
}

// Age implements [Headers]. An HTTP caller may also give a date, which rests on its clock.
func (h HTTPHeaders) Age() (time.Duration, bool, error) {
	values := h.Values(AgeHeader)
	age, err := ParseAge(values)
	for _, value := range h.Values(firstSentHeader) {
		date, bad := http.ParseTime(strings.TrimSpace(value))
		if bad != nil {
			return 0, false, errors.New(firstSentHeader + ` is not an HTTP date, such as "Sat, 02 Jan 2027 15:04:05 GMT"`)
		}
		age = max(age, time.Since(date).Abs())
	}
	return age, len(values) > 0 || age > 0, err
}
