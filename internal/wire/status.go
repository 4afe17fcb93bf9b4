package wire

import (
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// Codes is a set of gRPC codes.
type Codes uint32

// Has reports whether code is in the set.
func (s Codes) Has(code codes.Code) bool { return s&(1<<code) != 0 }

// List returns the codes in order.
func (s Codes) List() (list []codes.Code) {
	for code := range codes.Unauthenticated + 1 {
		if s.Has(code) {
			list = append(list, code)
		}
	}
	return list
}

// Breakage is the codes that do not say whether a call took effect.
const Breakage Codes = 1<<codes.Unavailable | 1<<codes.DeadlineExceeded | 1<<codes.Canceled |
	1<<codes.Unknown | 1<<codes.Internal

// Retried is the codes that clients commonly retry, and so need telling not to.
// With any other, pushback would only use up a throttled channel's retries.
const Retried Codes = 1<<codes.Unavailable | 1<<codes.ResourceExhausted | 1<<codes.Aborted |
	1<<codes.DeadlineExceeded | 1<<codes.Internal

// StatusOf maps a non-nil error as a gRPC or Connect server does, but never to OK.
func StatusOf(err error) *status.Status {
	st := ConnectStatus(err)
	if st == nil {
		var ok bool
		st, ok = status.FromError(err)
		if !ok {
			return status.FromContextError(err)
		}
	}
	if st.Code() == codes.OK {
		return status.New(codes.Unknown, err.Error())
	}
	return st
}

// Wrapped is for embedding in an error that adds a meaning to another, and
// reaches a client just as that one would.
type Wrapped struct{ Err error }

func (w Wrapped) Error() string { return w.Err.Error() }
func (w Wrapped) Unwrap() error { return w.Err }

// GRPCStatus is how package status reads the error.
func (w Wrapped) GRPCStatus() *status.Status { return StatusOf(w.Err) }
