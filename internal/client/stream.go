package client

import (
	"context"
	"errors"
	"io"
	"sync"

	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
)

// InterceptStream is a [grpc.StreamClientInterceptor] that gives a server stream its
// key, if a policy names its method or the caller has given one.
func (c *Client) InterceptStream(ctx context.Context, desc *grpc.StreamDesc, cc *grpc.ClientConn, method string, streamer grpc.Streamer, opts ...grpc.CallOption) (grpc.ClientStream, error) {
	if c.Err != nil {
		return nil, misuse("bad client option: %v", c.Err)
	}
	if desc.ClientStreams || !desc.ServerStreams || !c.Policies.ForStream(method, nil).Named && !c.hasKey(ctx) {
		return streamer(ctx, desc, cc, method, opts...)
	}
	s := &stream{out: newOutgoing(ctx, method, nil, cc, opts), ctx: ctx, opened: make(chan struct{})}
	s.start = func() (grpc.ClientStream, error) {
		if err := c.addKey(&s.out); err != nil {
			return nil, err
		}
		inner, err := streamer(s.out.ctx, desc, cc, method, s.out.opts...)
		if err != nil {
			return nil, s.end(err)
		}
		return inner, nil
	}
	return s, nil
}

func (c *Client) hasKey(ctx context.Context) bool {
	return ctx.Value(ownKey{}) != nil || len(metadata.ValueFromOutgoingContext(ctx, c.KeyHeader)) > 0
}

// stream is opened by its request, since the key may be in that or derived from it.
type stream struct {
	ctx   context.Context // the caller's
	out   outgoing
	start func() (grpc.ClientStream, error)

	opening sync.Once
	opened  chan struct{} // closed once inner or err is set
	inner   grpc.ClientStream
	err     error

	ending sync.Once
	ended  error
}

// open returns the request to send, which may be a copy that has the key.
func (s *stream) open(req any) any {
	s.opening.Do(func() {
		defer close(s.opened)
		s.out.req = req
		s.inner, s.err = s.start()
		req = s.out.req
	})
	return req
}

// await is for a reader, which may come before the request.
func (s *stream) await() error {
	select {
	case <-s.opened:
	case <-s.ctx.Done():
		s.opening.Do(func() {
			defer close(s.opened)
			s.err = status.FromContextError(s.ctx.Err()).Err()
		})
	}
	return s.err
}

// end returns the stream's first error, with its key.
func (s *stream) end(err error) error {
	s.ending.Do(func() { s.ended = s.out.end(err) })
	if s.ended == nil {
		return err
	}
	return s.ended
}

// SendMsg implements [grpc.ClientStream].
func (s *stream) SendMsg(req any) error {
	req = s.open(req)
	if s.err != nil {
		return s.err
	}
	// After io.EOF, RecvMsg has the status.
	err := s.inner.SendMsg(req)
	if err == nil || errors.Is(err, io.EOF) {
		return err
	}
	return s.end(err)
}

// CloseSend implements [grpc.ClientStream].
func (s *stream) CloseSend() error {
	s.open(nil)
	if s.err != nil {
		return s.err
	}
	return s.inner.CloseSend()
}

// RecvMsg implements [grpc.ClientStream].
func (s *stream) RecvMsg(m any) error {
	if err := s.await(); err != nil {
		return err
	}
	switch err := s.inner.RecvMsg(m); {
	case err == nil:
		return nil
	case errors.Is(err, io.EOF):
		_ = s.end(nil)
		return err
	default:
		return s.end(err)
	}
}

// Header implements [grpc.ClientStream].
func (s *stream) Header() (metadata.MD, error) {
	if err := s.await(); err != nil {
		return nil, err
	}
	return s.inner.Header()
}

// Trailer implements [grpc.ClientStream].
func (s *stream) Trailer() metadata.MD {
	if !s.isOpen() {
		return nil
	}
	return s.inner.Trailer()
}

// Context implements [grpc.ClientStream].
func (s *stream) Context() context.Context {
	if !s.isOpen() {
		return s.ctx
	}
	return s.inner.Context()
}

func (s *stream) isOpen() bool {
	select {
	case <-s.opened:
		return s.err == nil
	default:
		return false
	}
}
