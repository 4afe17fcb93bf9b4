package idemconnect

import (
	"context"

	"connectrpc.com/connect"

	"github.com/idempotency/idempotency/internal/core"
	"github.com/idempotency/idempotency/internal/wire"
)

// observe runs a call under [idempotency.WithObserveOnly].
func (s server) observe(ctx context.Context, in core.Call, c *call) (resp connect.AnyResponse, err error) {
	o, headers := s.guard.Observe(ctx, in), wire.HTTPHeaders(c.req.Header())
	o.Identify(headers)
	o.Run(ctx, func(ctx context.Context) error {
		resp, err = c.next(ctx, c.req)
		return err
	})
	if c.callerInfo != nil && o.MarksError(err, headers) {
		c.callerInfo.ResponseTrailer().Set(wire.ObservedTrailer, "true")
	}
	return keepStatus(resp, err)
}
