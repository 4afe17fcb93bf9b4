package scenario_test

import (
	"context"
	"encoding/binary"
	"runtime"
	"runtime/debug"
	"runtime/metrics"
	"slices"
	"strconv"
	"testing"
	"time"

	"github.com/klauspost/compress/zstd"
	"google.golang.org/grpc/codes"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/dev/rig"
	"github.com/idempotency/idempotency/internal/dev/testpb"
	"github.com/idempotency/idempotency/store"
	"github.com/idempotency/idempotency/store/memstore"
)

const mebibyte = 1 << 20

func readMetric(name string) int64 {
	sample := []metrics.Sample{{Name: name}}
	metrics.Read(sample)
	return int64(sample[0].Value.Uint64())
}

func liveHeap() int64 {
	runtime.GC()
	runtime.GC() // pools take two
	return readMetric("/gc/heap/live:bytes")
}

// capMemory sets the runtime's limit for one test. That limit is soft, so the
// function that it returns checks how far the heap has grown.
func capMemory(t *testing.T) (wantGrowthUnder func(limit int64)) {
	earlier := debug.SetMemoryLimit(512 * mebibyte)
	t.Cleanup(func() { debug.SetMemoryLimit(earlier) })
	start := liveHeap()
	return func(limit int64) {
		t.Helper()
		grown := liveHeap() - start
		if t.Logf("the heap has grown by %d KiB", grown>>10); grown >= limit {
			t.Fatalf("that is over the limit of %d KiB", limit>>10)
		}
	}
}

// sized picks the smaller figure under the race detector, and for -short.
func sized[T any](full, small T) T {
	info, _ := debug.ReadBuildInfo()
	if testing.Short() || slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"}) {
		return small
	}
	return full
}

func TestDistinctKeysGiveTheirMemoryBack(t *testing.T) {
	keys := sized(1_000_000, 20_000)
	rig.Simulate(t, func(t *testing.T, r *rig.Service) {
		g, req := rig.NewGuard(memstore.New(memstore.WithMaxBytes(512*mebibyte)), saveFirst), rig.UsualRequest()
		wantGrowthUnder := capMemory(t)
		for i := range keys {
			rig.Must(rig.CallDirectly(t.Context(), g, strconv.Itoa(i), req, r.Handler))
		}
		r.WantRuns(keys)
		wantGrowthUnder(int64(keys) * 400)

		time.Sleep(rig.DefaultTTL + time.Minute)
		wantGrowthUnder(mebibyte / 2)
		rig.WantEqual(t, "Close", g.Close(t.Context()), nil)
	})
}

func TestTenThousandWaiters(t *testing.T) {
	waiters := sized(10_000, 2000)
	rig.Simulate(t, func(t *testing.T, r *rig.Service) {
		a, b := r.Pair()
		first := a.Begin("k")
		wantGrowthUnder := capMemory(t)
		results := rig.Concurrently(waiters, func(int) rig.Result { return b.Charge("k") })
		b.AwaitWaiters(waiters)
		time.Sleep(time.Second)
		wantGrowthUnder(int64(waiters) * 16 << 10) // nearly all of it gRPC's

		first.Finish(nil).WantFresh(1)
		for _, res := range results() {
			res.WantReplay(1)
		}
		if calls := b.Store.Calls.Load(); calls > 300 {
			t.Errorf("a second's wait took %d store calls, more than one waiter needs", calls)
		}
		r.WantRuns(1)
	})
}

func TestWaitersForManyKeysShareAPollingBudget(t *testing.T) {
	const keys = 500
	rig.Simulate(t, func(t *testing.T, r *rig.Service) {
		a, b := r.Pair(idempotency.WithWait(2 * time.Second))
		for i := range keys {
			a.Begin(strconv.Itoa(i))
		}
		results := rig.Concurrently(keys, func(i int) rig.Result { return b.Charge(strconv.Itoa(i)) })
		time.Sleep(time.Second / 2)
		start := b.Store.Calls.Load()
		time.Sleep(time.Second)
		if polls := b.Store.Calls.Load() - start; polls > 5500 {
			t.Errorf("%d polls in a second, want about 5,000 at most", polls)
		}
		for _, res := range results() {
			res.WantRefusal(idempotency.ReasonInProgress)
		}
		r.WantRuns(keys)
	})
}

func TestLongOutageUnderLoad(t *testing.T) {
	const calls, backlog = 4500, 4096
	rig.Simulate(t, func(t *testing.T, r *rig.Service) {
		r.Unobserved = true
		a := r.Replica()
		a.Charge("done").WantFresh(1)
		wantGrowthUnder := capMemory(t)

		// Each claim lands, so each has to be released; until then, writes hang.
		a.Store.Inject(func(ctx context.Context, next store.Record, send rig.Send) (store.Record, error) {
			switch next.State {
			case store.Held:
				return rig.DropReply(ctx, next, send)
			case store.Released:
				return rig.NeverAnswer(ctx, next, send)
			default:
				return send(ctx)
			}
		})
		large := &testpb.Request{Payload: make([]byte, 16<<10)}
		for i := range calls {
			a.Call(rig.ChargeMethod, large, strconv.Itoa(i)).WantRefusal(idempotency.ReasonStoreUnavailable)
		}
		time.Sleep(sized(time.Minute, 3*time.Second))
		rig.WantEqual(t, "Stats", a.Guard.Stats(), idempotency.Stats{PendingSaves: backlog})
		wantGrowthUnder(backlog * 10 << 10) // so the requests are not kept
		a.Charge("done").WantReplay(1)
		r.WantRuns(1)

		a.Store.Restore()
		a.AwaitSaves()
		held := rig.Must(r.Store.Scan(t.Context(), store.Query{Limit: 2 * calls, HeldOnly: true}))
		rig.WantEqual(t, "stranded keys", len(held.Entries), 0)
		rig.WantEqual(t, "the next page", held.Next, "")
		a.Charge("0").WantFresh(2)
		a.Charge(strconv.Itoa(calls - 1)).WantFresh(3)
		wantGrowthUnder(6 * mebibyte) // the released records, and what the runtime keeps
	})
}

// peakLiveHeap is the most that a collection found alive while fn ran. A collection counts all
// that is allocated during it as alive, so that is taken off: a slow one gives too little, never too much.
func peakLiveHeap(fn func()) (peak int64) {
	start, done := liveHeap(), rig.InBackground(func() bool { fn(); return true })
	for len(done) == 0 {
		before := readMetric("/gc/heap/allocs:bytes")
		runtime.GC()
		live := readMetric("/gc/heap/live:bytes")
		peak = max(peak, live-start-(readMetric("/gc/heap/allocs:bytes")-before))
	}
	return peak
}

func TestLargeAndDeepRequests(t *testing.T) {
	// Each level has a map and a oneof, which the fingerprint has to put in order.
	nest := func(depth, size int) *testpb.Request {
		req := &testpb.Request{Payload: make([]byte, size)}
		for range depth {
			req = &testpb.Request{Labels: map[string]string{"a": "1"}, Source: &testpb.Request_Card{}, Nested: req}
		}
		return req
	}
	const size = 4*mebibyte - 64<<10
	capMemory(t)
	r := rig.NewService(t, memstore.New())
	a := r.Replica(rig.SlowStore)

	a.Call(rig.ChargeMethod, nest(0, size), "large").WantFresh(1)
	a.Call(rig.ChargeMethod, nest(0, size), "large").WantReplay(1)
	a.Call(rig.ChargeMethod, nest(0, size-1), "large").WantRefusal(idempotency.ReasonKeyReused)
	rig.WantEqual(t, "the record is small", len(r.Record("large").Data) < 100, true)

	payload := sized(size, size/8)
	deep := nest(98, payload)
	peak := peakLiveHeap(func() { a.Call(rig.ChargeMethod, deep, "deep") })
	if t.Logf("a deep request held %d MiB at once", peak/mebibyte); peak > 30*int64(payload) {
		t.Error("that is close to a copy for each level")
	}
	a.Inspect("deep", idempotency.StateDone)

	rig.WantText(t, a.Call(rig.ChargeMethod, nest(3000, payload), "too deep").WantCode(codes.InvalidArgument).Err, "nested more than 100 deep")
	a.Inspect("too deep", idempotency.StateAbsent)
	r.WantRuns(2)
}

func TestRecordThatClaimsAHugeSize(t *testing.T) {
	number := func(n uint64) string { return string(binary.AppendUvarint(nil, n)) }
	huge := number(1 << 40)
	bomb := string(rig.Must(zstd.NewWriter(nil, zstd.WithEncoderLevel(zstd.SpeedFastest))).EncodeAll(make([]byte, 32*mebibyte), nil))
	capMemory(t)
	r := rig.NewService(t, memstore.New())
	a := r.Replica()
	for key, record := range map[string]string{
		"header names":            "\x01\x02\x00" + huge,
		"header values":           "\x01\x02\x00\x01\x01a" + huge,
		"a name's length":         "\x01\x02\x00\x01" + number(1<<64-1),
		"details":                 "\x01\x02\x00\x00\x00\x01\x0a\x00" + huge,
		"a field of the response": "\x01\x02\x00\x00\x00\x00\x00\x1a" + huge,
		"a terabyte expanded":     "\x01\x12" + huge + bomb,
		"more than any limit":     "\x01\x12" + number(300*mebibyte) + bomb,
		"a false expanded size":   "\x01\x12" + number(100) + bomb,
		// A frame that gives no size, with 512 blocks that each repeat a byte 128 Ki times.
		"a frame with no size": "\x01\x12" + number(100) + "\x28\xb5\x2f\xfd\x00\x58" + string(slices.Repeat([]byte("\x02\x00\x10\x00"), 512)),
	} {
		start := readMetric("/gc/heap/allocs:bytes")
		a.WantLost(key, store.Done, rig.AddChecksum(key, []byte(record)))
		if used := readMetric("/gc/heap/allocs:bytes") - start; used > 4*mebibyte {
			t.Errorf("%s: refusing it took %d bytes", key, used)
		}
	}
	r.WantRuns(0)
}
