package idemotel_test

import (
	"os"
	"os/exec"
	"regexp"
	"strings"
	"testing"

	"github.com/idempotency/idempotency/idemotel"
	"github.com/idempotency/idempotency/internal/dev/servers/servertest"
	"github.com/idempotency/idempotency/store/memstore"
	"github.com/idempotency/idempotency/store/redisstore"
	"github.com/idempotency/idempotency/store/tiered"
)

const alertRules = "../docs/alerts.yml"

func TestPromtoolAcceptsAndFiresTheRules(t *testing.T) {
	promtool := servertest.Binary(t, "promtool")
	for _, args := range [][]string{{"check", "rules", alertRules}, {"test", "rules", "testdata/alerts_test.yml"}} {
		if out, err := exec.Command(promtool, args...).CombinedOutput(); err != nil {
			t.Errorf("promtool %v: %v\n%s", args, err, out)
		}
	}
}

// scrapeAfterOneCall is a scrape of a healthy server that has every feature.
func scrapeAfterOneCall(t *testing.T) samples {
	rdb := connect(t, servertest.Redis(t).Addr)
	r := newRig(t, tiered.New(redisstore.NewCache(rdb), memstore.New()), idemotel.WithRedis(rdb))
	r.call(t.Context(), charge, "k", 1, succeed)
	return r.scrape(t)
}

func TestAlertSeriesExistBeforeAnyTrouble(t *testing.T) {
	rules, err := os.ReadFile(alertRules)
	check(t, err)
	got := scrapeAfterOneCall(t)
	scraped := map[string]bool{}
	for series := range got {
		name, _, _ := strings.Cut(series, "{")
		scraped[name] = true
	}
	used := regexp.MustCompile(`(idempotency_\w+)(?:\{event=~?"([^"]+)")?`).FindAllStringSubmatch(string(rules), -1)
	if len(used) == 0 {
		t.Fatal("the rules name no metric")
	}
	for _, match := range regexp.MustCompile(`needs="(\w+)"`).FindAllStringSubmatch(string(rules), -1) {
		got.expect(t, samples{unknown("crash", match[1]): 0})
	}
	for _, match := range used {
		if !scraped[match[1]] {
			t.Errorf("%s is not in a scrape", match[1])
		}
		for event := range strings.FieldsFuncSeq(match[2], func(r rune) bool { return r == '|' }) {
			got.expect(t, samples{match[1] + `{event="` + event + `"}`: 0})
		}
	}
}

func TestEveryMetricAndEventIsDocumented(t *testing.T) {
	page, err := os.ReadFile("../docs/metrics.md")
	check(t, err)
	parts := regexp.MustCompile(`^(\w+?)(?:_bucket|_sum|_count)?(?:$|\{(?:event="(\w+)")?)`)
	for series := range scrapeAfterOneCall(t) {
		for _, name := range parts.FindStringSubmatch(series)[1:] {
			if name != "" && !strings.Contains(string(page), "`"+name+"`") {
				t.Errorf("docs/metrics.md lacks %s", name)
			}
		}
	}
}
