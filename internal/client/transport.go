package client

import (
	"context"
	"time"
)

// What a transport other than grpc-go needs, to be the invoker of this package's
// interceptors.

type targetKey struct{}

// WithTarget names the server of a call that has no gRPC connection.
func WithTarget(ctx context.Context, target string) context.Context {
	return context.WithValue(ctx, targetKey{}, target)
}

// Sending is an attempt's key. Key is empty if its method is off.
type Sending struct {
	Header, Key string

	clock *clock
	at    time.Time
}

// Send returns what an invoker is to send, given its context.
func Send(ctx context.Context) Sending {
	k := ctx.Value(chosenKey{}).(*chosen)
	return Sending{Header: k.header, Key: k.key, clock: k.clock, at: time.Now()}
}

// Ages returns the ages to send with a key, in place of those that the caller has given.
func (s Sending) Ages(given []string) []string { return s.clock.ages(given) }

// Done notes that the attempt may have reached a server.
func (s Sending) Done() { s.clock.sent(s.at) }
