package wire

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"regexp"
	"slices"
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
	age, err := ParseAge(splitJoined(values))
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
	age, err := ParseAge(splitJoined(values))
	for _, value := range splitDates(h.Values(firstSentHeader)) {
		date, bad := http.ParseTime(strings.TrimSpace(value))
		if bad != nil {
			return 0, false, errors.New(firstSentHeader + ` is not an HTTP date, such as "Sat, 02 Jan 2027 15:04:05 GMT"`)
		}
		age = max(age, time.Since(date).Abs())
	}
	return age, len(values) > 0 || age > 0, err
}

// A proxy may join the lines of a repeated header with commas. The functions below undo that.

// splitJoined is for values that have no commas of their own.
func splitJoined(values []string) (split []string) {
	for _, value := range values {
		split = slices.AppendSeq(split, strings.SplitSeq(value, ","))
	}
	return split
}

func splitDates(values []string) (split []string) {
	for _, value := range values {
		for date := range strings.SplitAfterSeq(value, "GMT,") {
			split = append(split, strings.TrimSuffix(date, ","))
		}
	}
	return split
}

var (
	quotedKey  = regexp.MustCompile(`"(?:[^"\\]|\\.)*"`)
	quotedKeys = regexp.MustCompile(fmt.Sprintf(`^\s*%s(?:\s*,\s*%[1]s)+\s*$`, quotedKey))
)

// SplitKeys returns the keys in the values of a key header. A key may have commas, so only a
// list of quoted keys is split. It fails for a value such as "y, y", which may be a key of its
// own or the key "y" twice: either reading could let a call run a second time.
func SplitKeys(values []string) (keys []string, _ error) {
	if !slices.ContainsFunc(values, func(value string) bool { return strings.Contains(value, ",") }) {
		return values, nil
	}
	for _, value := range values {
		switch {
		case quotedKeys.MatchString(value):
			keys = append(keys, quotedKey.FindAllString(value, -1)...)
		case IsRepeated(value):
			return nil, errors.New("the key repeats itself after a comma, as it does when a proxy joins two header lines; " +
				"send one line, or put the key in double quotes")
		default:
			keys = append(keys, value)
		}
	}
	return keys, nil
}

// IsRepeated reports whether value is two or more spellings of one key or name, joined by commas.
func IsRepeated(value string) bool {
	pieces := strings.SplitN(value, ",", MaxKeyLen) // one with more is too long to be a key
	for size := 1; size <= len(pieces)/2; size++ {
		if len(pieces)%size != 0 {
			continue
		}
		var lines []string
		for line := range slices.Chunk(pieces, size) {
			lines = append(lines, strings.Join(line, ","))
		}
		if _, err := ParseKeys(lines); err == nil {
			return true
		}
	}
	return false
}
