package redisstore_test

import (
	"testing"

	"github.com/idempotency/idempotency/internal/dev/servers/servertest"
	"github.com/idempotency/idempotency/store"
	"github.com/idempotency/idempotency/store/redisstore"
)

func TestPrefixesKeepStoresApart(t *testing.T) {
	r := servertest.Redis(t)
	rdb, shared := connect(t, r.Addr), store.ID(random())
	type tenant struct {
		store  store.Store
		own    store.ID
		answer store.Record
	}
	tenants := map[string]tenant{}
	for _, prefix := range []string{"", "a", "ab", "a*", "a?", "a[b]", `a\`, `a\b`, "a[", "a]", "{a}:", "a b\n"} {
		tn := tenant{open(t, rdb, redisstore.WithPrefix(prefix)), random(), newAnswer(10)}
		expectWrite(t, tn.store, shared, none, tn.answer)
		expectWrite(t, tn.store, tn.own, none, tn.answer)
		must(t, r.Do("SET", prefix+"not a record", "x").Err())
		tenants[prefix] = tn
	}
	for prefix, tn := range tenants {
		expectGet(t, tn.store, shared, tn.answer)
		if got := scanAll(t, tn.store); len(got) != 2 || got[shared].Size != 10 || got[tn.own].Size != 10 {
			t.Errorf("a scan under %q found %v", prefix, got)
		}
	}
}

func TestScanVisitsEveryMasterInSmallPages(t *testing.T) {
	const records = 600
	c := servertest.Cluster(t, 0)
	s := open(t, connectCluster(t, c))
	for range records {
		expectWrite(t, s, random(), none, newClaim())
	}
	for _, master := range c.Nodes {
		if n, err := master.Do("DBSIZE").Int(); n == 0 {
			t.Fatalf("%s holds no keys: %v", master.Addr, err)
		}
	}
	if got := scanAll(t, s); len(got) != records {
		t.Errorf("a scan found %d of %d records", len(got), records)
	}
	page, err := s.Scan(t.Context(), store.Query{Limit: 10})
	if err != nil || len(page.Entries) > 50 {
		t.Errorf("a page of 10 has %d entries, error %v", len(page.Entries), err)
	}
	// A cursor is good on any replica of the service.
	if _, err := open(t, connectCluster(t, c)).Scan(t.Context(), store.Query{Limit: 10, Cursor: page.Next}); err != nil {
		t.Error(err)
	}
}

func TestScanRefusesBadQueries(t *testing.T) {
	s := open(t, connect(t, servertest.Redis(t).Addr))
	for _, q := range []store.Query{{}, {Limit: -1}, {Limit: 1, Cursor: "x"}, {Limit: 1, Cursor: "0 not-a-master"}} {
		if _, err := s.Scan(t.Context(), q); err == nil {
			t.Errorf("Scan(%+v) gave no error", q)
		}
	}
}
