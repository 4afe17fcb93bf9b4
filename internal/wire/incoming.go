package wire

import (
	"context"
	"sync"

	"google.golang.org/grpc/metadata"
)

// StripIncoming applies [Strip] to the incoming metadata of ctx. That takes a copy,
// which is made only if somebody reads the metadata.
func StripIncoming(ctx context.Context, keyHeader string) context.Context {
	return &strippedContext{Context: ctx, keyHeader: keyHeader}
}

type strippedContext struct {
	context.Context
	keyHeader string

	once     sync.Once
	stripped context.Context
}

func (c *strippedContext) Value(key any) any {
	if key != incomingKey {
		return c.Context.Value(key)
	}
	c.once.Do(func() {
		c.stripped = c.Context
		if md, ok := metadata.FromIncomingContext(c.Context); ok {
			c.stripped = metadata.NewIncomingContext(c.Context, Strip(md, c.keyHeader))
		}
	})
	return c.stripped.Value(key)
}

// incomingKey is what gRPC asks a context for when it wants the incoming metadata.
var incomingKey = func() any {
	ctx := &askedContext{Context: context.Background()}
	metadata.FromIncomingContext(ctx)
	return ctx.key
}()

type askedContext struct {
	context.Context
	key any
}

func (c *askedContext) Value(key any) any {
	c.key = key
	return nil
}
