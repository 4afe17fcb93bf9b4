package idemconnect

import (
	"context"
	"net/http"
	"reflect"

	"connectrpc.com/connect"
)

// A request's headers are a map that others may be reading at any time: outer middleware on
// a server, and on a client the transport, even after its call has returned. So the rest of
// the chain always gets a copy of the request, with a map that we never change afterwards.

// copyRequest returns req with another message and other headers.
func copyRequest(req connect.AnyRequest, msg any, header http.Header) connect.AnyRequest {
	from := reflect.Indirect(reflect.ValueOf(req))
	if from.Type().PkgPath() != reflect.TypeFor[connect.Spec]().PkgPath() {
		return wrappedRequest{req, msg, header} // an earlier interceptor has wrapped it too
	}
	// A handler takes only a *connect.Request[T], which has no way to replace its headers.
	to := reflect.New(from.Type())
	to.Elem().Set(from)
	to.Elem().FieldByName("Msg").Set(reflect.ValueOf(msg))
	reflect.NewAt(reflect.TypeOf(header), to.Elem().FieldByName("header").Addr().UnsafePointer()).Elem().Set(reflect.ValueOf(header))
	return to.Interface().(connect.AnyRequest)
}

type wrappedRequest struct {
	connect.AnyRequest
	msg    any
	header http.Header
}

func (r wrappedRequest) Any() any            { return r.msg }
func (r wrappedRequest) Header() http.Header { return r.header }

// callInfo is a handler's [connect.CallInfo] with other maps. A nil one is not replaced.
type callInfo struct {
	connect.CallInfo
	request, header, trailer http.Header
}

func (i *callInfo) RequestHeader() http.Header { return i.request }

func (i *callInfo) ResponseHeader() http.Header {
	if i.header == nil {
		return i.CallInfo.ResponseHeader()
	}
	return i.header
}

func (i *callInfo) ResponseTrailer() http.Header {
	if i.trailer == nil {
		return i.CallInfo.ResponseTrailer()
	}
	return i.trailer
}

// callInfoContext makes [connect.CallInfoForHandlerContext] find info, in place of the
// one that info embeds.
type callInfoContext struct {
	context.Context
	info *callInfo
}

func (c *callInfoContext) Value(key any) any {
	value := c.Context.Value(key)
	if value == any(c.info.CallInfo) {
		return c.info
	}
	return value
}
