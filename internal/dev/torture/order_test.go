package main

import (
	"testing"

	"google.golang.org/grpc/status"

	"github.com/idempotency/idempotency"
)

func TestAnOrderMustBeWhollyDoneOrWhollyUndone(t *testing.T) {
	shipped, failed := idempotency.Entry{State: idempotency.StateDone}, idempotency.Entry{State: idempotency.StateDone, Status: status.Convert(errCannotShip)}
	for name, c := range map[string]struct {
		ending  idempotency.Entry
		effects []orderEffect
		want    int
	}{
		"done":                   {shipped, []orderEffect{reserve, charge, ship}, 0},
		"undone":                 {failed, []orderEffect{reserve, charge, refund, release}, 0},
		"a reservation repeated": {shipped, []orderEffect{reserve, reserve, charge, ship}, 0},
		"not shipped":            {shipped, []orderEffect{reserve, charge}, 1},
		"shipped and refunded":   {failed, []orderEffect{reserve, charge, ship, refund, release}, 1},
		"refunded twice":         {failed, []orderEffect{reserve, charge, refund, refund, release}, 1},
		"undone oldest first":    {failed, []orderEffect{reserve, charge, release, refund}, 1},
		"begun and absent":       {idempotency.Entry{State: idempotency.StateAbsent}, []orderEffect{reserve}, 1},
	} {
		r := &round{bank: bank{ledger: ledger(t.TempDir())}}
		for _, e := range c.effects {
			if err := r.bank.ledger.append(entry{Kind: paid, Item: uint32(e), Leg: opID(e)}); err != nil {
				t.Fatal(err)
			}
		}
		if err := r.checkOrder(order{}, c.ending); err != nil || len(r.violations) != c.want {
			t.Errorf("%s: got %v and %v, want %d violations", name, r.violations, err, c.want)
		}
	}
}
