package idemotel_test

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"google.golang.org/grpc"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/idemotel"
	"github.com/idempotency/idempotency/internal/dev/servers"
	"github.com/idempotency/idempotency/internal/dev/servers/servertest"
	"github.com/idempotency/idempotency/internal/dev/testpb"
	"github.com/idempotency/idempotency/store/memstore"
	"github.com/idempotency/idempotency/store/redisstore"
	"github.com/idempotency/idempotency/store/tiered"
)

func (r *rig) keyless(ctx context.Context, method string) {
	_, _ = r.guard.UnaryServerInterceptor()(ctx, &testpb.Request{}, &grpc.UnaryServerInfo{FullMethod: method}, succeed)
}

func TestKeylessCallsAreCounted(t *testing.T) {
	r := newRig(t, memstore.New())
	r.keyless(t.Context(), charge)
	r.keyless(t.Context(), charge)
	r.keyless(t.Context(), testpb.Bank_Balance_FullMethodName)
	r.call(t.Context(), testpb.Bank_Refund_FullMethodName, "k", 1, succeed)
	got := r.scrape(t)
	want := samples{
		`idempotency_keyless_calls_total{method="` + charge + `"}`:                            2,
		`idempotency_keyless_calls_total{method="` + testpb.Bank_Refund_FullMethodName + `"}`: 0,
	}
	got.expect(t, want)
	if len(got.containing("keyless")) != len(want) || len(got.containing("idempotency_calls_total")) != 1 {
		t.Errorf("other series have counted these calls: %v", got.containing("calls_total"))
	}
}

// dashboardQueries returns each query of the dashboard as Grafana would send it.
func dashboardQueries(t *testing.T) (queries []string) {
	data, err := os.ReadFile("../docs/dashboard.json")
	check(t, err)
	var dashboard struct {
		Templating struct {
			List []struct{ Type, Query string }
		}
		Panels []struct{ Targets []struct{ Expr string } }
	}
	check(t, json.Unmarshal(data, &dashboard))
	for _, variable := range dashboard.Templating.List {
		if variable.Type == "query" {
			queries = append(queries, regexp.MustCompile(`^label_values\((\w+), (\w+)\)$`).ReplaceAllString(variable.Query, `$1{$2!=""}`))
		}
	}
	for _, panel := range dashboard.Panels {
		for _, target := range panel.Targets {
			queries = append(queries, strings.NewReplacer("$job", "bank", "$__rate_interval", "1m").Replace(target.Expr))
		}
	}
	if len(dashboard.Panels) == 0 || len(queries) < len(dashboard.Panels) {
		t.Fatalf("%d panels have %d queries", len(dashboard.Panels), len(queries))
	}
	return queries
}

// startPrometheus returns the URL of a server that scrapes target.
func startPrometheus(t *testing.T, binary, target string) string {
	dir := t.TempDir()
	config := fmt.Sprintf(`scrape_configs: [{job_name: bank, scrape_interval: 2s, static_configs: [{targets: [%q]}]}]`, target)
	check(t, os.WriteFile(filepath.Join(dir, "prometheus.yml"), []byte(config), 0o600))
	log, err := os.Create(filepath.Join(dir, "log"))
	check(t, err)
	defer log.Close()
	cmd := exec.Command(binary, "--config.file=prometheus.yml", "--storage.tsdb.path=data", "--web.listen-address=127.0.0.1:0")
	cmd.Dir, cmd.Stderr = dir, log
	process, err := servers.Spawn(cmd)
	check(t, err)
	t.Cleanup(process.Kill)

	// Prometheus logs its port and its readiness in either order.
	address := regexp.MustCompile(`address=(127\.0\.0\.1:[1-9]\d*)\s`)
	for start := time.Now(); ; time.Sleep(50 * time.Millisecond) {
		text, err := os.ReadFile(log.Name())
		check(t, err)
		if match := address.FindSubmatch(text); match != nil && strings.Contains(string(text), "ready to receive") {
			return "http://" + string(match[1])
		} else if time.Since(start) > time.Minute {
			t.Fatalf("Prometheus did not start:\n%s", text)
		}
	}
}

// hasData reports whether a query gives a number, and fails the test if it is malformed.
func hasData(t *testing.T, prometheus, query string) bool {
	resp, err := http.PostForm(prometheus+"/api/v1/query", url.Values{"query": {query}})
	check(t, err)
	defer resp.Body.Close()
	var answer struct {
		Error string
		Data  struct{ Result []struct{ Value [2]any } }
	}
	check(t, json.NewDecoder(resp.Body).Decode(&answer))
	if answer.Error != "" {
		t.Fatalf("%s: %s", query, answer.Error)
	}
	return slices.ContainsFunc(answer.Data.Result, func(sample struct{ Value [2]any }) bool { return sample.Value[1] != "NaN" })
}

// The queries of the roll-out guide are run too.
func TestEveryDashboardQueryHasData(t *testing.T) {
	binary, queries := servertest.Binary(t, "prometheus"), dashboardQueries(t)
	rdb := connect(t, servertest.Redis(t).Addr)
	r := newRig(t, tiered.New(redisstore.NewCache(rdb), memstore.New()), idemotel.WithRedis(rdb))
	observing, err := r.telemetry.NewGuard(memstore.New(), idempotency.SharedScope, idempotency.WithObserveOnly())
	check(t, err)
	rollout, err := os.ReadFile("../docs/rollout.md")
	check(t, err)
	for _, match := range regexp.MustCompile("```promql\n(.*)\n").FindAllSubmatch(rollout, -1) {
		queries = append(queries, string(match[1]))
	}
	(&rig{guard: observing}).call(t.Context(), charge, "k", 1, failWith(errors.New("declined")))
	target := httptest.NewServer(r.metrics)
	defer target.Close()
	prometheus := startPrometheus(t, binary, target.Listener.Addr().String())

	for n, start := 0, time.Now(); len(queries) > 0; n++ {
		if time.Since(start) > time.Minute {
			t.Fatalf("these queries have no data:\n%s", strings.Join(queries, "\n"))
		}
		r.keyless(t.Context(), charge)
		var calls sync.WaitGroup
		for range 2 { // one runs, and the other waits for it
			calls.Go(func() {
				r.call(t.Context(), charge, fmt.Sprint(n), 1, func(context.Context, any) (any, error) {
					time.Sleep(300 * time.Millisecond)
					return receipt, nil
				})
			})
		}
		calls.Wait()
		queries = slices.DeleteFunc(queries, func(query string) bool { return hasData(t, prometheus, query) })
	}
}
