package storetest_test

import (
	"context"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/idempotency/idempotency/store"
	"github.com/idempotency/idempotency/store/memstore"
	"github.com/idempotency/idempotency/store/storetest"
)

// flawed is a sound store with one flaw, which it names.
type flawed struct {
	store.Store
	flaw string
}

func (f flawed) Get(ctx context.Context, id store.ID) (store.Record, error) {
	r, err := f.Store.Get(ctx, id)
	switch f.flaw {
	case "reads an error as absent":
		err = nil
	case "has no negative leases":
		r.Lease = max(r.Lease, 0)
	}
	return r, err
}

func (f flawed) Put(ctx context.Context, id store.ID, old store.Version, next store.Record) (store.Record, error) {
	found, _ := f.Store.Get(ctx, id)
	switch f.flaw {
	case "ignores revisions":
		if found.Version.Owner == old.Owner {
			old = found.Version
		}
	case "takes released for absent":
		if found.State == store.Released {
			old = found.Version
		}
	case "checks and then writes":
		if found.State == store.Absent {
			time.Sleep(10 * time.Millisecond)
			_, err := f.Store.Put(ctx, id, old, next)
			return next, err
		}
	case "keeps the first expiry":
		if found.State != store.Absent {
			next.TTL = found.TTL
		}
	case "truncates data":
		next.Data = next.Data[:min(len(next.Data), 1<<20)]
	}
	return f.Store.Put(ctx, id, old, next)
}

func (f flawed) Scan(ctx context.Context, q store.Query) (store.Page, error) {
	page, err := f.Store.Scan(ctx, q)
	if f.flaw == "scans one page" {
		page.Next = ""
	}
	return page, err
}

// A failing subtest fails its parent, so each flawed store gets a process.
func TestFlawsAreFound(t *testing.T) {
	const variable = "IDEMPOTENCY_TEST_FLAW"
	if flaw := os.Getenv(variable); flaw != "" {
		storetest.Run(t, func(*testing.T) store.Store { return flawed{memstore.New(), flaw} })
		return
	}
	for _, tc := range []struct{ flaw, foundBy string }{
		{"ignores revisions", "Swap"},
		{"ignores revisions", "Model"},
		{"takes released for absent", "LateArrivals"},
		{"takes released for absent", "Model"},
		{"checks and then writes", "OneWinner"},
		{"keeps the first expiry", "Expiry"},
		{"has no negative leases", "Lease"},
		{"truncates data", "Data"},
		{"reads an error as absent", "EndedContext"},
		{"scans one page", "Scan"},
	} {
		subtest := t.Name() + "/" + tc.foundBy
		cmd := exec.CommandContext(t.Context(), os.Args[0], "-test.run="+subtest)
		cmd.Env = append(os.Environ(), variable+"="+tc.flaw)
		if out, _ := cmd.CombinedOutput(); !strings.Contains(string(out), "--- FAIL: "+subtest) {
			t.Errorf("%s passes a store that %s:\n%s", tc.foundBy, tc.flaw, out)
		}
	}
}
