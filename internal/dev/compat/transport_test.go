package compat_test

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"mime/multipart"
	"net/http"
	"net/url"
	"strconv"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/dev/testpb"
)

// call is a request, and how its handler ends if it runs.
type call struct {
	via         *transport
	rerun       bool // whether it goes to a method that has WithRerun
	key, ending string
	req         *testpb.Request
}

func (c call) endingWith(ending string) call {
	c.ending = ending
	return c
}

// result is what a caller gets, over any transport.
type result struct {
	code    int // a gRPC code or an HTTP status
	reason  idempotency.RefusalReason
	attempt int // that made the response
	// body is the messages and the status, or the HTTP body. metadata is the headers
	// and trailers that the handler sets. A replay must repeat both.
	body, metadata string
}

func (r result) String() string {
	return fmt.Sprintf("code %d, reason %q, attempt %d, body %.300q, metadata %s", r.code, r.reason, r.attempt, r.body, r.metadata)
}

// send retries for as long as the guard asks it to.
func (s server) send(c call) result {
	ctx, cancel := context.WithTimeout(s.t.Context(), maxWait)
	defer cancel()
	for {
		r := c.via.send(ctx, s, c)
		if r.reason != idempotency.ReasonInProgress && r.reason != idempotency.ReasonStoreUnavailable {
			return r
		}
		time.Sleep(10 * time.Millisecond)
	}
}

// transport is one way to reach a guarded handler of ./server.
type transport struct {
	name string
	send func(context.Context, server, call) result
	// What the handler can do beyond a response and an error.
	isHTTP, setsMetadata, canRerun, canComplete bool
}

var (
	unary = &transport{name: "unary", setsMetadata: true, canRerun: true, canComplete: true,
		send: func(ctx context.Context, s server, c call) result {
			if c.rerun {
				return sendGRPC(ctx, s, c, testpb.Bank_Refund_FullMethodName, idempotency.KeyHeader)
			}
			return sendGRPC(ctx, s, c, testpb.Bank_Charge_FullMethodName, idempotency.KeyHeader)
		}}
	checkout = &transport{name: "checkout", send: func(ctx context.Context, s server, c call) result {
		return sendGRPC(ctx, s, c, testpb.Shop_Checkout_FullMethodName, idempotency.KeyHeader)
	}}
	stream = &transport{name: "stream", setsMetadata: true, send: func(ctx context.Context, s server, c call) result {
		return sendGRPC(ctx, s, c, testpb.Bank_Watch_FullMethodName, idempotency.KeyHeader)
	}}

	// transports has those that the scenarios of TestRollout run on.
	transports = []*transport{
		unary, stream, viaDo("protobuf"), viaDo("json"),
		viaHTTP("json", asJSON), viaHTTP("form", asForm), viaHTTP("query", asQuery), viaHTTP("multipart", asMultipart),
	}
)

func viaDo(format string) *transport {
	return &transport{name: "Do-" + format, canRerun: true, canComplete: format == "protobuf",
		send: func(ctx context.Context, s server, c call) result {
			ctx = metadata.AppendToOutgoingContext(ctx, "format", format, "rerun", strconv.FormatBool(c.rerun))
			return sendGRPC(ctx, s, c, testpb.Bank_Balance_FullMethodName, "operation")
		}}
}

// sendGRPC reads every call as a server stream. On the wire, a unary call is one.
func sendGRPC(ctx context.Context, s server, c call, method, keyHeader string) (r result) {
	ctx = metadata.AppendToOutgoingContext(ctx, keyHeader, c.key, "ending", c.ending)
	in, err := s.conn.NewStream(ctx, &grpc.StreamDesc{ServerStreams: true}, method)
	if err != nil {
		return failedToSend(err)
	}
	_ = in.SendMsg(c.req) // RecvMsg returns its error
	for {
		resp := new(testpb.Response)
		if err = in.RecvMsg(resp); err != nil {
			break
		}
		r.attempt, r.body = int(resp.Amount), r.body+encode(resp)
	}
	if !errors.Is(err, io.EOF) {
		st := status.Convert(err)
		r.code, r.reason, r.body = int(st.Code()), idempotency.Reason(err), r.body+encode(st.Proto())
	}
	header, _ := in.Header()
	if values := append(header["receipt"], in.Trailer()["receipt-bin"]...); len(values) > 0 {
		r.metadata = fmt.Sprintf("%q", values)
	}
	return r
}

func encode(m proto.Message) string {
	data, _ := proto.Marshal(m) // which was just unmarshalled
	return fmt.Sprint(len(data), ":", string(data))
}

// failedToSend is a result that no test expects.
func failedToSend(err error) result { return result{code: -1, body: err.Error()} }

// httpRequest is the parts of a request that carry its values.
type httpRequest struct{ query, contentType, body string }

func viaHTTP(format string, build func(url.Values) httpRequest) *transport {
	return &transport{name: "HTTP-" + format, isHTTP: true, setsMetadata: true, canRerun: true, canComplete: true,
		send: func(ctx context.Context, s server, c call) result {
			r, err := sendHTTP(ctx, s, c, build(url.Values{"account": {c.req.Account}, "note": {string(c.req.Payload)}, "item": {"b", "a"}}))
			if err != nil {
				return failedToSend(err)
			}
			return r
		}}
}

func asJSON(v url.Values) httpRequest {
	body, _ := json.Marshal(v) // which cannot fail
	return httpRequest{contentType: "application/json", body: string(body)}
}

// asForm and asQuery have a name out of order, so that their fingerprints have two digests.
func asForm(v url.Values) httpRequest {
	return httpRequest{contentType: "application/x-www-form-urlencoded", body: "z=1&" + v.Encode()}
}

func asQuery(v url.Values) httpRequest { return httpRequest{query: "?z=1&" + v.Encode()} }

// asMultipart has a new boundary each time.
func asMultipart(v url.Values) httpRequest {
	var body bytes.Buffer // which takes every write
	form := multipart.NewWriter(&body)
	_ = form.WriteField("account", v.Get("account"))
	file, _ := form.CreateFormFile("note", "note.txt")
	_, _ = io.WriteString(file, v.Get("note"))
	_ = form.Close()
	return httpRequest{contentType: form.FormDataContentType(), body: body.String()}
}

func sendHTTP(ctx context.Context, s server, c call, parts httpRequest) (result, error) {
	path := "/charge"
	if c.rerun {
		path = "/refund"
	}
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, s.url+path+parts.query, bytes.NewBufferString(parts.body))
	if err != nil {
		return result{}, err
	}
	req.Header = http.Header{"Idempotency-Key": {c.key}, "Ending": {c.ending}}
	if parts.contentType != "" {
		req.Header.Set("Content-Type", parts.contentType)
	}
	resp, err := s.http.Do(req)
	if err != nil {
		return result{}, err
	}
	defer resp.Body.Close()
	body, err := io.ReadAll(resp.Body)
	if err != nil {
		return result{}, err
	}

	r := result{code: resp.StatusCode, body: string(body), reason: idempotency.RefusalReason(resp.Header.Get("Idempotent-Reason"))}
	r.attempt, _ = strconv.Atoi(resp.Header.Get("Attempt"))
	if receipt := resp.Header["Receipt"]; receipt != nil {
		r.metadata = fmt.Sprint(receipt, resp.Header["Content-Type"], resp.Trailer)
	}
	if resp.Header.Get("Content-Type") == "application/problem+json" {
		var problem struct{ Reason idempotency.RefusalReason }
		err = json.Unmarshal(body, &problem)
		r.reason = problem.Reason
	}
	return r, err
}
