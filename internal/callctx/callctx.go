// Package callctx finds the guard's values from whichever context a handler passes on.
package callctx

import (
	"context"
	"reflect"
)

// ginContextKey is gin.ContextKey, under which a *gin.Context gives itself.
const ginContextKey = "_gin-gonic/gin/contextkey"

// Value is ctx.Value, but also looks in the request's context if ctx is, or comes from, a
// *gin.Context. By default that hides its request's values.
func Value(ctx context.Context, key any) any {
	if value := ctx.Value(key); value != nil {
		return value
	}
	c := reflect.Indirect(reflect.ValueOf(ctx.Value(ginContextKey)))
	if c.Kind() != reflect.Struct {
		return nil
	}
	// The engine may not import net/http, so the request is known by its method.
	request := c.FieldByName("Request")
	if request.Kind() != reflect.Pointer || request.IsNil() {
		return nil
	}
	if r, ok := reflect.TypeAssert[interface{ Context() context.Context }](request); ok {
		return r.Context().Value(key)
	}
	return nil
}
