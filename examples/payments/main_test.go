package main

import (
	"io"
	"net"
	"net/http"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5"

	pb "github.com/idempotency/idempotency/examples/payments/paymentsv1"
	"github.com/idempotency/idempotency/internal/dev/servers/servertest"
)

func wantStory(t *testing.T, args ...string) {
	t.Helper()
	wantText(t, runCommand(t, 0, args...), "the connection broke", "idempotent-replayed: true", "ledger entries: 1",
		"all 50 got", "KEY_REUSED", "already created", "second call got", "ledger entries: 4",
		"at the crash: stock holds 1, charges 1, refunds 0, parcels 0, emails 0",
		"now:          stock holds 1, charges 1, refunds 0, parcels 1, emails 1",
		"now:          stock holds 1, charges 2, refunds 1, parcels 1, emails 1",
		"ledger entries: 5", "The ledger is right")
}

func TestStory(t *testing.T) {
	t.Parallel()
	wantStory(t)
}

func TestStoryTwiceOnRedis(t *testing.T) {
	servertest.Slow(t, "waits for two leases to lapse")
	t.Parallel()
	redis := servertest.Redis(t)
	for run := 1; run <= 2; run++ {
		wantStory(t, "-redis", redis.URL)
		keys, err := redis.Do("DBSIZE").Int()
		check(t, err)
		if keys < 16*run {
			t.Errorf("Redis has %d keys after run %d, want those of 6 calls and 10 steps for each", keys, run)
		}
	}
}

func TestStoryOnPostgres(t *testing.T) {
	t.Parallel()
	pg, redis := servertest.Postgres(t, "fsync=off"), servertest.Redis(t)
	wantStory(t, "-postgres", pg.URL)
	wantStory(t, "-postgres", pg.URL, "-redis", redis.URL)
	if keys, err := redis.Do("DBSIZE").Int(); keys == 0 {
		t.Errorf("nothing was cached in Redis (error: %v)", err)
	}
	outage := servertest.Proxy(t, redis.Addr)
	outage.Cut()
	wantStory(t, "-postgres", pg.URL, "-redis", "redis://"+outage.Addr)

	conn, err := pgx.Connect(t.Context(), pg.URL)
	check(t, err)
	defer conn.Close(t.Context())
	var rows int
	check(t, conn.QueryRow(t.Context(), "SELECT count(*) FROM payments_ledger").Scan(&rows))
	if rows != 15 {
		t.Errorf("the ledger has %d rows, want 5 for each run", rows)
	}
}

func TestStoryNoticesAWrongLedger(t *testing.T) {
	for name, tap := range map[string]func(entry, func(entry) error) error{
		"no entry":    func(entry, func(entry) error) error { return nil },
		"two entries": func(e entry, add func(entry) error) error { _ = add(e); return add(e) },
	} {
		db, outside := openTapped(t, config{}, tap), &sandbox{}
		if err := tellStory(t.Context(), io.Discard, serve(t, config{}, db, outside).addr, db, outside); err == nil || !strings.Contains(err.Error(), "the ledger is wrong") {
			t.Errorf("%s: the story ended with %v", name, err)
		}
	}
}

func TestBadFlags(t *testing.T) {
	taken, err := net.Listen("tcp", anyPort)
	check(t, err)
	defer taken.Close()
	down := servertest.Proxy(t, taken.Addr().String())
	down.Cut()

	const password = "s3cret"
	for name, tc := range map[string]struct {
		args   []string
		status int
		want   string
	}{
		"help":             {[]string{"-help"}, 0, "-postgres URL"},
		"unknown flag":     {[]string{"-rediss=redis://:s3cret@" + down.Addr}, 2, "-rediss"},
		"argument":         {[]string{"redis://:s3cret@" + down.Addr}, 2, "only flags"},
		"negative delay":   {[]string{"-delay", "-1s"}, 2, "-delay"},
		"bad Redis URL":    {[]string{"-redis", "redis://:s3cret@" + down.Addr + "port"}, 1, "-redis: not a URL"},
		"bad Postgres URL": {[]string{"-postgres", "postgres://shop:s3cret@" + down.Addr + "port/db"}, 1, "-postgres: not a URL"},
		"Redis down":       {[]string{"-redis", "redis://:s3cret@" + down.Addr}, 1, down.Addr},
		"Postgres down":    {[]string{"-postgres", "postgres://shop:s3cret@" + down.Addr + "/db"}, 1, down.Addr},
		"no port":          {[]string{"-serve", "127.0.0.1"}, 1, "-serve: "},
		"HTTP port taken":  {[]string{"-http", taken.Addr().String()}, 1, "-http: "},
		"metrics taken":    {[]string{"-http", anyPort, "-metrics", taken.Addr().String()}, 1, "-metrics: "},
	} {
		t.Run(name, func(t *testing.T) {
			out := runCommand(t, tc.status, tc.args...)
			wantText(t, out, tc.want)
			if strings.Contains(out, password) {
				t.Errorf("the password was printed:\n%s", out)
			}
		})
	}
}

func TestHTTPAndMetrics(t *testing.T) {
	d := startCommand(t, "-serve", anyPort, "-http", anyPort, "-metrics", anyPort)
	charges := "http://" + d.addr("HTTP") + "/v1/charges"
	keyed := http.Header{"Authorization": {"Bearer shop"}, "Idempotency-Key": {`"k"`}}

	first, err := dial(t, d.addr("gRPC")).Charge(as(t, "shop"), &pb.ChargeRequest{AmountCents: 100})
	check(t, err)
	wantText(t, fetch(t, http.MethodPost, charges, `{"amount_cents": 100}`, keyed),
		"200 OK", "\nIdempotent-Replayed: true", first.GetReceiptId())
	wantText(t, fetch(t, http.MethodPost, charges, `{"amount_cents": 200}`, keyed), "422 Unprocessable", "KEY_REUSED")
	wantText(t, fetch(t, http.MethodPost, charges, `{"amount_cents": 100}`, http.Header{"Authorization": {"Bearer shop"}}),
		"400 Bad Request", "KEY_REQUIRED")
	wantText(t, fetch(t, http.MethodPost, charges, `{"amount_cents": 100}`, http.Header{}), "401 Unauthorized")

	for _, addr := range []string{d.addr("HTTP"), d.addr("metrics")} {
		wantText(t, fetch(t, http.MethodGet, "http://"+addr+"/metrics", "", http.Header{}),
			"# TYPE idempotency_calls_total counter", `outcome="executed"} 1`, `outcome="replayed"} 1`, "idempotency_redis_up")
	}
	wantText(t, d.String(), "decision=executed", "decision=replayed")
}

func TestAnswerOutlivesARestart(t *testing.T) {
	redis := servertest.Redis(t)
	var receipts [2]string
	for i := range receipts {
		d := startCommand(t, "-serve", anyPort, "-redis", redis.URL)
		resp, err := dial(t, d.addr("gRPC")).Charge(as(t, "shop"), &pb.ChargeRequest{AmountCents: 100})
		check(t, err)
		receipts[i] = resp.GetReceiptId()
		d.stop()
	}
	if receipts[0] != receipts[1] {
		t.Errorf("the receipts differ: %v", receipts)
	}
}

func TestReadinessFollowsTheStore(t *testing.T) {
	link := servertest.Proxy(t, servertest.Redis(t).Addr)
	d := startCommand(t, "-metrics", anyPort, "-redis", "redis://"+link.Addr)
	readyz := "http://" + d.addr("metrics") + "/readyz"
	wantText(t, fetch(t, http.MethodGet, readyz, "", http.Header{}), "200 OK")
	link.Cut()
	wantText(t, fetch(t, http.MethodGet, readyz, "", http.Header{}), "503 Service Unavailable")
}
