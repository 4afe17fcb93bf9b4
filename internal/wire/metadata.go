// Package wire is what callers see of the guard, whichever way they reach it:
// the names of its metadata, and its refusals.
package wire

import (
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
)

const (
	// KeyHeader carries the key, unless the guard is given another name.
	KeyHeader = "idempotency-key"
	// AgeHeader carries the milliseconds since the key was first sent.
	AgeHeader = "idempotency-age-ms"
	// ReplayedHeader is "true" on a replay.
	ReplayedHeader = "idempotent-replayed"
	// FinalTrailer says that a retry would get the same again. Its value is the
	// number of the code that it speaks of, since something between the guard and
	// the caller may put an error of its own in the answer's place.
	FinalTrailer = "idempotent-final"
	// ObservedTrailer is "true" on the error of a keyed call that was only observed, which
	// a retry would run again.
	ObservedTrailer = "idempotent-observed"
	// PushbackTrailer steers gRPC's built-in retry.
	PushbackTrailer = "grpc-retry-pushback-ms"
)

var headerName = regexp.MustCompile(`^[a-z0-9_.-]+$`)

// HeaderName returns name as metadata spells it, and an error if it cannot
// carry a key.
func HeaderName(name string) (string, error) {
	name = strings.ToLower(strings.TrimSpace(name))
	if !headerName.MatchString(name) || strings.HasPrefix(name, "grpc-") || strings.HasSuffix(name, "-bin") {
		return name, fmt.Errorf("%q is not a name for text metadata", name)
	}
	return name, nil
}

// retryCounters are what go-grpc-middleware's retry adds from its second attempt
// on, in its versions 2 and 1.
var retryCounters = [...]string{"x-retry-attempt", "x-retry-attempty"}

// IsRetry reports whether outgoing metadata comes from inside such a retry.
func IsRetry(md metadata.MD) bool {
	return slices.ContainsFunc(retryCounters[:], func(name string) bool { return len(md[name]) > 0 })
}

// Strip takes out of md what must not travel on if a handler forwards its
// metadata: the key, its age, and the retry counter, which would make the
// handler's own client think that it had been placed inside a retry interceptor.
func Strip(md metadata.MD, keyHeader string) metadata.MD {
	for _, name := range stripped(keyHeader) {
		delete(md, name)
	}
	return md
}

func stripped(keyHeader string) [5]string {
	return [...]string{keyHeader, KeyHeader, AgeHeader, retryCounters[0], retryCounters[1]}
}

var finalOK = metadata.MD{FinalTrailer: {"0"}}

// Final returns the trailers of an answer or a refusal that is final. They must
// not be changed.
func Final(code codes.Code) metadata.MD {
	if code == codes.OK {
		return finalOK
	}
	md := metadata.MD{FinalTrailer: {strconv.Itoa(int(code))}}
	if Retried.Has(code) {
		md[PushbackTrailer] = []string{"-1"}
	}
	return md
}

// IsFinal reports whether a call's trailers say that its error, or its success, is final.
func IsFinal(trailer metadata.MD, err error) bool {
	return slices.Contains(trailer[FinalTrailer], strconv.Itoa(int(status.Code(err))))
}

// MaxAge is what any greater age counts as, so that sums of ages do not overflow.
const MaxAge = 100 * 365 * 24 * time.Hour

// FormatAge rounds up, since an age of zero marks a first attempt.
func FormatAge(age time.Duration) string { return strconv.FormatInt(age.Milliseconds()+1, 10) }

// ParseAge returns the greatest of the values of [AgeHeader].
func ParseAge(values []string) (time.Duration, error) {
	var most uint64
	for _, value := range values {
		ms, err := strconv.ParseUint(strings.TrimSpace(value), 10, 64)
		if err != nil {
			return 0, errors.New(AgeHeader + " is not a whole number of milliseconds")
		}
		most = max(most, ms)
	}
	return time.Duration(min(most, uint64(MaxAge/time.Millisecond))) * time.Millisecond, nil
}
