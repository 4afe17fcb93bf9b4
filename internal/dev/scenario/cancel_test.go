package scenario_test

import (
	"context"
	"fmt"
	"net/http"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/encoding/prototext"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/idemhttp"
	"github.com/idempotency/idempotency/internal/dev/rig"
	"github.com/idempotency/idempotency/internal/dev/testpb"
	pb "github.com/idempotency/idempotency/proto/idempotency/v1"
	"github.com/idempotency/idempotency/store"
)

// keyClient calls a replica's KeyService about the keys of one method.
type keyClient struct {
	*rig.Replica
	ctx    context.Context
	client pb.KeyServiceClient
	method string
	age    time.Duration // or 0, for no date at all
}

// withKeyService starts a replica that serves KeyService too.
func withKeyService(r *rig.Service, opts ...idempotency.Option) keyClient {
	register, service := r.Register, new(struct{ pb.KeyServiceServer })
	defer func() { r.Register = register }()
	r.Register = func(srv *grpc.Server) { register(srv); pb.RegisterKeyServiceServer(srv, service) }
	service.KeyServiceServer = pb.UnimplementedKeyServiceServer{}
	p := r.Replica(opts...)
	service.KeyServiceServer = p.Guard.KeyService()
	return keyClient{Replica: p, ctx: r.T.Context(), client: pb.NewKeyServiceClient(p.Conn), method: rig.ChargeMethod, age: time.Nanosecond}
}

func sentNow() idempotency.CancelOption { return idempotency.WithFirstSent(time.Now()) }

func (k keyClient) aged(age time.Duration) keyClient { k.age = age; return k }
func (k keyClient) of(method string) keyClient       { k.method = method; return k }

func (k keyClient) firstSent() *timestamppb.Timestamp {
	if k.age == 0 {
		return nil
	}
	return timestamppb.New(time.Now().Add(-k.age))
}

func (k keyClient) get(key string) (*pb.KeyStatus, error) {
	resp, err := k.client.GetKey(k.ctx, &pb.GetKeyRequest{Method: k.method, Key: key, Age: durationpb.New(k.age), FirstSent: k.firstSent()})
	return resp.GetStatus(), err
}

func (k keyClient) cancel(key string) (*pb.KeyStatus, error) {
	resp, err := k.client.CancelKey(k.ctx, &pb.CancelKeyRequest{Method: k.method, Key: key, Age: durationpb.New(k.age), FirstSent: k.firstSent()})
	return resp.GetStatus(), err
}

// want checks what GetKey says of a key, and then what CancelKey does. It skips one that is "".
func (k keyClient) want(key, get, cancel string) {
	k.T.Helper()
	if get != "" {
		got, err := k.get(key)
		rig.WantEqual(k.T, "GetKey", fmt.Sprint(got.GetState(), err), "KEY_STATE_"+get+" <nil>")
	}
	if cancel != "" {
		got, err := k.cancel(key)
		rig.WantEqual(k.T, "CancelKey", fmt.Sprint(got.GetState(), err), "KEY_STATE_"+cancel+" <nil>")
	}
}

func (k keyClient) wantError(key string, code codes.Code, text string) {
	k.T.Helper()
	for _, ask := range []func(string) (*pb.KeyStatus, error){k.get, k.cancel} {
		_, err := ask(key)
		rig.WantEqual(k.T, "the code for "+k.method, status.Code(err), code)
		rig.WantText(k.T, err, text)
		rig.WantNoText(k.T, err.Error(), rig.ErrStoreCut.Error())
	}
}

func TestCancelledKeyNeverRuns(t *testing.T) {
	for name, opts := range map[string]rig.Options{
		"default": nil, "rerun": {idempotency.WithRerun()}, "reconcile": {rig.ReconcileTo(idempotency.NothingHappened())},
		"encrypted": rig.Encrypted, "reject duplicates": {idempotency.WithRejectDuplicates()},
	} {
		rig.SimulateCase(t, name, func(t *testing.T, r *rig.Service) {
			a, b := r.Pair(opts...)
			for range 2 {
				e := rig.Must(a.Guard.Cancel(t.Context(), "shared", rig.ChargeMethod, "k", sentNow()))
				rig.WantEqual(t, "the entry", []any{e.Cancelled(), e.Key, e.ExpiresIn}, []any{true, "k", rig.DefaultUnknownTTL})
			}
			a.WantDecisions(idempotency.Cancelled)
			b.Charge("k").WantRefusal(idempotency.ReasonKeyCancelled)
			b.Call(rig.ChargeMethod, &testpb.Request{Note: "any request"}, "k").WantRefusal(idempotency.ReasonKeyCancelled)
			rig.WantEqual(t, "the event", b.WantDecisions(idempotency.Refused, idempotency.Refused)[0].Reason, idempotency.ReasonKeyCancelled)

			time.Sleep(rig.DefaultUnknownTTL - time.Second)
			b.Charge("k").WantRefusal(idempotency.ReasonKeyCancelled)
			r.WantRuns(0)
		})
	}
}

// generatedKey returns the key of a call whose request is lost on its way.
func generatedKey(p *rig.Replica) (key string) {
	p.Client(idempotency.UnaryClientInterceptor(),
		func(ctx context.Context, _ string, _, _ any, _ *grpc.ClientConn, _ grpc.UnaryInvoker, _ ...grpc.CallOption) error {
			md, _ := metadata.FromOutgoingContext(ctx)
			key = md[idempotency.KeyHeader][0]
			return status.Error(codes.Unavailable, "lost")
		}).Charge().WantCode(codes.Unavailable)
	return key
}

func TestGeneratedKeyOutlivesItsCancellation(t *testing.T) {
	for name, opts := range map[string]rig.Options{
		"default": nil, "rerun": {idempotency.WithRerun()}, "reconcile": {rig.ReconcileTo(idempotency.NothingHappened())},
	} {
		rig.SimulateCase(t, name, func(t *testing.T, r *rig.Service) {
			k := withKeyService(r, opts...)
			key := generatedKey(k.Replica)
			k.aged(0).want(key, "ABSENT", "CANCELLED")
			time.Sleep(rig.DefaultUnknownTTL + time.Second)
			for range 2 {
				k.Client(idempotency.UnaryClientInterceptor()).ChargeIn(idempotency.ContextWithKey(t.Context(), key)).
					WantRefusal(idempotency.ReasonOutcomeUnknown)
				time.Sleep(time.Hour)
			}
			r.WantRuns(0)
		})
	}
}

func TestCancelLeavesAKeyThatIsNotFree(t *testing.T) {
	rig.Simulate(t, func(t *testing.T, r *rig.Service) {
		k := withKeyService(r, idempotency.WithMaxAnswerSize(100))
		var effects rig.Effects

		k.Charge("done").WantFresh(1)
		k.want("done", "SUCCEEDED", "SUCCEEDED")
		resp := rig.Must(rig.Must(k.get("done")).Response.UnmarshalNew())
		rig.WantEqual(t, "the response", resp.(*testpb.Response).Receipt, "run 1")
		k.Charge("done").WantReplay(1)

		running := k.Begin("running")
		k.want("running", "RUNNING", "RUNNING")
		running.Finish(nil).WantFresh(2)

		r.Script(rig.FailWith(rig.ErrDeclined), rig.WithPayload(make([]byte, 200)))
		k.Charge("declined").WantCode(codes.FailedPrecondition)
		failed := rig.Must(k.cancel("declined"))
		rig.WantEqual(t, "a failure", []any{failed.State, failed.ErrorCode, failed.ErrorMessage}, []any{pb.KeyState_KEY_STATE_FAILED, int32(9), "declined"})
		k.Charge("large").WantFresh(4)
		k.want("large", "RESULT_LOST", "RESULT_LOST")

		k.LeaveUnknown("unknown")
		k.want("unknown", "UNKNOWN", "UNKNOWN")

		r.Script(func(ctx context.Context, resp *testpb.Response) error {
			_ = effects.Steps("charge")(ctx, resp)
			return rig.ErrNotTried
		}, effects.Steps("charge", "ship"))
		k.Charge("unfinished")
		k.want("unfinished", "UNKNOWN", "UNKNOWN")
		k.Charge("unfinished").WantFresh(7)
		effects.Want(t, "charge", "ship")

		// A handler that passes on a downstream guard's KEY_CANCELLED has run.
		k.want("downstream", "", "CANCELLED")
		r.Script(rig.FailWith(k.Charge("downstream").Err))
		k.Charge("upstream").WantCode(codes.FailedPrecondition)
		k.want("upstream", "FAILED", "FAILED")
	})
}

func TestCancelOfAReleasedKey(t *testing.T) {
	rig.Simulate(t, func(t *testing.T, r *rig.Service) {
		k := withKeyService(r)
		time.Sleep(time.Minute) // so that the store is older than the key
		r.Script(rig.FailWith(rig.ErrNotTried))
		k.Charge("k").WantCode(codes.Unavailable)
		k.aged(time.Second).want("k", "ABSENT", "CANCELLED")
		k.Charge("k").WantRefusal(idempotency.ReasonKeyCancelled)
		r.WantRuns(1)
	})
}

func TestKeyThatWasReleasedWithStepsIsNotCancelled(t *testing.T) {
	for name, idle := range map[string]time.Duration{"released": 0, "the release has expired": time.Hour} {
		rig.SimulateCase(t, name, func(t *testing.T, r *rig.Service) {
			k, keyless := withKeyService(r, rig.Encrypted...), withKeyService(r)
			var effects rig.Effects
			r.Script(func(ctx context.Context, resp *testpb.Response) error {
				_ = effects.Steps("charge")(ctx, resp)
				return rig.ErrNotTried
			}, effects.Steps("charge", "ship"))
			k.Charge("k")
			// This is what an earlier release leaves.
			rig.Must(r.Store.Put(t.Context(), rig.IDOf(rig.ChargeMethod, "k"), r.Record("k").Version,
				store.Record{State: store.Released, Version: store.Version{Rev: 1}, TTL: 15 * time.Minute}))
			time.Sleep(idle)

			k.want("k", "UNKNOWN", "UNKNOWN")
			keyless.want("k", "UNKNOWN", "UNKNOWN") // which cannot read the list of steps
			e := rig.Must(k.Guard.Cancel(t.Context(), "shared", rig.ChargeMethod, "k", sentNow()))
			rig.WantEqual(t, "the entry", []any{e.Cause, len(e.Steps)}, []any{idempotency.CauseUnfinished, 1})
			k.WantSettle(e, rig.FoundRun(1), idempotency.ErrNotUnknown)
			k.Charge("k").WantFresh(2)
			effects.Want(t, "charge", "ship")
		})
	}
}

func TestKeyThatRanWhileObservedIsNotCancelled(t *testing.T) {
	rig.Simulate(t, func(t *testing.T, r *rig.Service) {
		observer := r.Replica(idempotency.WithObserveOnly())
		observer.Charge("k")
		rig.WantEqual(t, "Close", observer.Guard.Close(t.Context()), nil)
		k := withKeyService(r)
		k.want("k", "", "UNKNOWN")
		k.want("other", "", "CANCELLED")
		r.WantRuns(1)
	})
}

func TestKeyServiceThroughARedisLoss(t *testing.T) {
	r := rig.OnRedis(t)
	k, start := withKeyService(r.Service, rig.SlowStore), time.Now()
	// A query that is slow to arrive makes its key seem that much younger. It must still be older than the loss.
	time.Sleep(2 * time.Second)
	k.Charge("done").WantFresh(1)
	k.want("cancelled", "", "CANCELLED")
	// The store has not written this, so it does not put it back, as if its writer had died.
	r.Do("SET", rig.RedisKey("lost"), "D", "EX", 600)
	k.want("lost", "RESULT_LOST", "")

	r.Do("FLUSHALL")
	// Any of these may wait a second for the put-back, so each takes the age anew.
	k.aged(time.Since(start)).want("done", "SUCCEEDED", "")
	k.aged(time.Since(start)).want("done", "", "SUCCEEDED")
	k.aged(time.Since(start)).want("lost", "UNKNOWN", "")
	k.aged(time.Since(start)).want("lost", "", "UNKNOWN")
	k.Charge("cancelled").WantRefusal(idempotency.ReasonKeyCancelled)
	r.WantRuns(1)
}

func TestCancelThatFails(t *testing.T) {
	cancel := func(p *rig.Replica) (idempotency.Entry, error) {
		return p.Guard.Cancel(p.T.Context(), "shared", rig.ChargeMethod, "k", sentNow())
	}
	rig.SimulateCase(t, "the answer does not arrive", func(t *testing.T, r *rig.Service) {
		k := withKeyService(r)
		k.Store.Inject(rig.DropAnswers)
		_, err := cancel(k.Replica)
		rig.WantText(t, err, rig.ErrStoreCut.Error())
		k.AwaitSaves()
		k.want("k", "ABSENT", "")
		k.Store.Cut()
		k.wantError("k", codes.Unavailable, "ask again")
		r.Replica().Charge("k").WantFresh(1)
	})
	rig.SimulateCase(t, "its reply is lost", func(t *testing.T, r *rig.Service) {
		k := withKeyService(r)
		k.Store.InjectOnce(store.Done, rig.DropReply)
		_, err := cancel(k.Replica)
		rig.WantEqual(t, "the reason", idempotency.Reason(err), idempotency.ReasonStoreUnavailable)
		k.AwaitSaves()
		k.want("k", "CANCELLED", "CANCELLED")
	})
	rig.SimulateCase(t, "the server dies with its claim", func(t *testing.T, r *rig.Service) {
		a, b := r.Pair()
		a.Store.InjectOnce(store.Done, func(context.Context, store.Record, rig.Send) (store.Record, error) {
			a.Store.Cut()
			return store.Record{}, rig.ErrStoreCut
		})
		_, err := cancel(a)
		rig.WantText(t, err, rig.ErrStoreCut.Error())
		b.Inspect("k", idempotency.StateRunning)
		time.Sleep(rig.DefaultLease + time.Second)
		rig.WantEqual(t, "cancelled", rig.Must(cancel(b)).Cancelled(), true)
	})
}

func TestKeyServiceShowsOnlyTheCallersOwn(t *testing.T) {
	rig.Simulate(t, func(t *testing.T, r *rig.Service) {
		r.Scope = idempotency.HeaderScope("x-user")
		nobody := withKeyService(r, rig.Encrypted...)
		alice, bob := nobody, nobody
		alice.ctx, bob.ctx = metadata.AppendToOutgoingContext(t.Context(), "x-user", "alice"), metadata.AppendToOutgoingContext(t.Context(), "x-user", "bob")
		r.Script(func(ctx context.Context, _ *testpb.Response) error {
			_ = grpc.SetTrailer(ctx, metadata.Pairs("x-token", "hunter2"))
			return grpc.SetHeader(ctx, metadata.Pairs("set-cookie", "hunter2"))
		})
		alice.ChargeIn(rig.WithKeys(alice.ctx, "k")).WantFresh(1)

		nobody.wantError("k", codes.Unauthenticated, "")
		bob.want("k", "ABSENT", "CANCELLED")
		bob.want("next", "", "CANCELLED")
		alice.ChargeIn(rig.WithKeys(alice.ctx, "next")).WantFresh(2)

		var header, trailer metadata.MD
		resp := rig.Must(alice.client.GetKey(alice.ctx, &pb.GetKeyRequest{Method: rig.ChargeMethod, Key: "k"}, grpc.Header(&header), grpc.Trailer(&trailer)))
		rig.WantText(t, prototext.Format(resp), "SUCCEEDED", "run 1")
		rig.WantNoText(t, fmt.Sprint(prototext.Format(resp), header, trailer), "hunter2")
	})
}

func TestCancelRefusesWhatIsNotGuarded(t *testing.T) {
	rig.Simulate(t, func(t *testing.T, r *rig.Service) {
		k := withKeyService(r, idempotency.ForMethod("/jobs/pay"), idempotency.ForMethod("/unlinked.Till/*"),
			idempotency.ForMethod(testpb.Annotated_ByField_FullMethodName, idempotency.WithObserveOnly()),
			idempotency.ForMethod(rig.RefundMethod, idempotency.WithKeyFunc(func(context.Context, *testpb.Request) (string, error) { return "made", nil })))
		idemhttp.Middleware(k.Guard)
		idemhttp.Middleware(k.Guard, idemhttp.WithOperation("/http/mixed"))
		idemhttp.Middleware(k.Guard, idemhttp.WithOperation("/http/mixed"), idemhttp.WithPolicy(idempotency.Off()))
		idemhttp.Middleware(k.Guard, idemhttp.WithOperation("/http/hook"), idemhttp.WithKeyFunc(func(*http.Request) (string, error) { return "made", nil }))
		refused := func(method, why string) {
			t.Helper()
			k.of(method).wantError("k", codes.FailedPrecondition, why)
			_, err := k.Guard.Cancel(t.Context(), "shared", method, "k", sentNow())
			rig.WantText(t, err, why)
		}
		for _, off := range []string{testpb.Annotated_Off_FullMethodName, testpb.Bank_Balance_FullMethodName, pb.KeyService_CancelKey_FullMethodName, "/http/mixed"} {
			refused(off, "is off")
		}
		refused(testpb.Annotated_ByField_FullMethodName, "only observed")
		refused(testpb.Bank_Watch_FullMethodName, "stream")
		for _, unknown := range []string{"", "Charge", rig.ChargeMethod[1:], rig.ChargeMethod + "s", "/jobs/other", "/unlinked.Till/Typo", "/unlinked.Till/*"} {
			refused(unknown, "that this server knows")
		}
		rig.WantEqual(t, "store calls", k.Store.Calls.Load(), 0)

		for _, own := range []string{"/jobs/pay", rig.RefundMethod, "/http/hook"} {
			k.of(own).wantError("k", codes.FailedPrecondition, "makes the keys")
			rig.WantEqual(t, "cancelled", rig.Must(k.Guard.Cancel(t.Context(), "shared", own, "made", sentNow())).Cancelled(), true)
		}
		k.Call(rig.RefundMethod, rig.UsualRequest()).WantRefusal(idempotency.ReasonKeyCancelled)
		k.of("/http/request").want("k", "ABSENT", "CANCELLED")

		// Check says which of the linked services this server has.
		rig.Must(k.Guard.Check(k.Server.GetServiceInfo(), "/jobs/pay", rig.PayMethod, "pay"))
		refused(testpb.Shop_Checkout_FullMethodName, "that this server knows")
		k.want("k", "ABSENT", "CANCELLED")
		rig.WantEqual(t, "cancelled", rig.Must(k.Guard.Cancel(t.Context(), "shared", "pay", "k", sentNow())).Cancelled(), true)

		k.wantError("", codes.InvalidArgument, "the key is empty")
		k.wantError("é", codes.InvalidArgument, "printable")
		k.aged(-time.Second).wantError("k", codes.InvalidArgument, "negative")
	})
}

func TestCancelFindsEverySpellingAndName(t *testing.T) {
	rig.Simulate(t, func(t *testing.T, r *rig.Service) {
		k := withKeyService(r, idempotency.ForMethod("/jobs/pay"),
			idempotency.ForMethod(rig.RefundMethod, idempotency.WithName(rig.ChargeMethod), idempotency.WithTTL(time.Hour)))
		upper := strings.ToUpper(rig.SomeUUID)
		k.of(rig.RefundMethod).want(` "`+upper+`"`, "ABSENT", "CANCELLED")
		k.Charge(rig.SomeUUID).WantRefusal(idempotency.ReasonKeyCancelled)
		k.Call(rig.RefundMethod, rig.UsualRequest(), upper).WantRefusal(idempotency.ReasonKeyCancelled)
		// The key may have gone to the method that has the shorter TTL.
		k.aged(2*time.Hour).want("old", "UNKNOWN", "UNKNOWN")

		// An operation's key has no other spelling.
		pay := func(key string) error {
			_, err := idempotency.Do(t.Context(), k.Guard, idempotency.Operation{Scope: "s", Name: "/jobs/pay", Key: key}, r.Handle)
			return err
		}
		for _, key := range []string{upper, "é"} {
			rig.WantEqual(t, "cancelled", rig.Must(k.Guard.Cancel(t.Context(), "s", "/jobs/pay", key, sentNow())).Cancelled(), true)
			rig.WantEqual(t, "the reason", idempotency.Reason(pay(key)), idempotency.ReasonKeyCancelled)
		}
		rig.WantEqual(t, "Do", pay(" ran"), nil)
		rig.WantEqual(t, "with no age", rig.Must(k.Guard.Cancel(t.Context(), "s", "/jobs/pay", " ran")).State, idempotency.StateDone)
		rig.WantEqual(t, "cancelled", rig.Must(k.Guard.Cancel(t.Context(), "s", "/jobs/pay", " ran", sentNow())).Cancelled(), false)
		r.WantRuns(1)
	})
}

func TestKeyServiceIsNeverGuarded(t *testing.T) {
	rig.Simulate(t, func(t *testing.T, r *rig.Service) {
		sent := r.Attempts(0)
		k := withKeyService(r, idempotency.WithRequiredKey())
		k.want("plain", "ABSENT", "CANCELLED")

		// With a key, the second GetKey would replay the first.
		k.ctx = idempotency.ContextWithKey(t.Context(), "k")
		k.want("k", "ABSENT", "CANCELLED")
		k.want("k", "CANCELLED", "")

		k.ctx, k.client = t.Context(), pb.NewKeyServiceClient(k.Client(idempotency.RetryClientInterceptor()).Conn)
		k.want("ours", "ABSENT", "CANCELLED")
		rig.WantEqual(t, "the keys sent", sent.All(), []string{"", "", "k", "k", "k", "", ""})
		k.WantDecisions(idempotency.Cancelled, idempotency.Cancelled, idempotency.Cancelled)
	})
}
