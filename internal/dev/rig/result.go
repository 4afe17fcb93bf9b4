package rig

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/dev/testpb"
)

// Result is all that a caller sees of one call.
type Result struct {
	T               *testing.T
	Resp            *testpb.Response
	Err             error
	Header, Trailer metadata.MD
	took            time.Duration
}

// wireContract is each reason's code, and what it tells gRPC's built-in retry.
var wireContract = map[idempotency.RefusalReason]struct {
	code     codes.Code
	pushback string
}{
	"KEY_REQUIRED":      {codes.InvalidArgument, ""},
	"KEY_INVALID":       {codes.InvalidArgument, ""},
	"KEY_REUSED":        {codes.InvalidArgument, ""},
	"KEY_CANCELLED":     {codes.FailedPrecondition, ""},
	"IN_PROGRESS":       {codes.Unavailable, "500"},
	"STORE_UNAVAILABLE": {codes.Unavailable, ""},
	"OVERLOADED":        {codes.Unavailable, ""},
	"OUTCOME_UNKNOWN":   {codes.Unknown, ""},
	"DUPLICATE":         {codes.AlreadyExists, ""},
	"RESULT_LOST":       {codes.DataLoss, ""},
}

// CodeOf returns the documented code of a refusal.
func CodeOf(reason idempotency.RefusalReason) codes.Code { return wireContract[reason].code }

// Replayed reports whether the answer is marked as a replay.
func (r Result) Replayed() bool {
	return slices.Equal(r.Header["idempotent-replayed"], []string{"true"})
}

// WantAnswer checks for the response of the given run, replayed or not.
func (r Result) WantAnswer(run int) Result {
	r.T.Helper()
	if want := fmt.Sprint("run ", run); r.Err != nil || r.Resp.GetReceipt() != want {
		r.T.Fatalf("got %q, %v; want %q", r.Resp.GetReceipt(), r.Err, want)
	}
	return r
}

// WantFresh checks for the response of the given run, not marked as a replay.
func (r Result) WantFresh(run int) Result {
	r.T.Helper()
	return r.WantAnswer(run).WantReplayed(false)
}

// WantReplay checks for the response of the given run, marked as a replay.
func (r Result) WantReplay(run int) Result {
	r.T.Helper()
	return r.WantAnswer(run).WantReplayed(true)
}

// WantReplayed checks whether the answer is marked as a replay.
func (r Result) WantReplayed(want bool) Result {
	r.T.Helper()
	WantEqual(r.T, "marked as a replay", r.Replayed(), want)
	return r
}

// WantCode is for errors that are not the guard's refusals.
func (r Result) WantCode(want codes.Code) Result {
	r.T.Helper()
	if status.Code(r.Err) != want || idempotency.Reason(r.Err) != "" {
		r.T.Fatalf("got %v with reason %q, want %v with none", r.Err, idempotency.Reason(r.Err), want)
	}
	return r
}

// WantTook is exact, and so only for the fake clock.
func (r Result) WantTook(want time.Duration) Result {
	r.T.Helper()
	WantEqual(r.T, "the call's duration", r.took, want)
	return r
}

// WantRefusal checks the whole wire contract of a reason.
func (r Result) WantRefusal(reason idempotency.RefusalReason) Result {
	r.T.Helper()
	st, want := status.Convert(r.Err), wireContract[reason]
	if got := idempotency.Reason(r.Err); got != reason || st.Code() != want.code {
		r.T.Fatalf("got %q, %v with reason %q; want %v with %q", r.Resp.GetReceipt(), r.Err, got, want.code, reason)
	}
	WantEqual(r.T, "the number of headers", len(r.Header), 0)
	WantEqual(r.T, "pushback", r.Pushback(), want.pushback)
	WantEqual(r.T, "is final", r.Final(), want.code != codes.Unavailable && want.code != codes.Unknown)
	WantNoText(r.T, strings.ToLower(st.Proto().String()), ErrStoreCut.Error(), "127.0.0.1", "redis", "tcp", "oom ")
	return r
}

// WantUnknownWith checks for a handler's own error with the reason OUTCOME_UNKNOWN.
func (r Result) WantUnknownWith(own error) {
	r.T.Helper()
	got, want := status.Convert(r.Err).Proto(), status.Convert(own).Proto()
	WantEqual(r.T, "the reason", idempotency.Reason(r.Err), idempotency.ReasonOutcomeUnknown)
	if got.Details = got.Details[:len(got.Details)-1]; !proto.Equal(got, want) {
		r.T.Fatalf("got %v, want %v", got, want)
	}
	WantEqual(r.T, "headers and advice", []any{len(r.Header), r.Final(), r.Pushback()}, []any{0, false, ""})
}

// Final reports whether the trailers mark the call's code as final.
func (r Result) Final() bool {
	return slices.Equal(r.Trailer["idempotent-final"], []string{fmt.Sprint(int(status.Code(r.Err)))})
}

// Pushback returns the delay that the trailers ask of gRPC's built-in retry, or "".
func (r Result) Pushback() string { return strings.Join(r.Trailer["grpc-retry-pushback-ms"], ",") }

// WantSameAs compares all that a caller sees, but for the guard's own marks.
func (r Result) WantSameAs(want Result) {
	r.T.Helper()
	if !proto.Equal(r.Resp, want.Resp) || !proto.Equal(status.Convert(r.Err).Proto(), status.Convert(want.Err).Proto()) {
		r.T.Fatalf("got %.200v, %v; want %.200v, %v", r.Resp, r.Err, want.Resp, want.Err)
	}
	unmarked := func(md metadata.MD) metadata.MD {
		md = md.Copy()
		for _, name := range []string{"idempotent-replayed", "idempotent-final", "grpc-retry-pushback-ms", "content-type"} {
			delete(md, name)
		}
		return md
	}
	WantEqual(r.T, "headers", unmarked(r.Header), unmarked(want.Header))
	WantEqual(r.T, "trailers", unmarked(r.Trailer), unmarked(want.Trailer))
}
