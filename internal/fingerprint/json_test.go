package fingerprint_test

import (
	"math/big"
	"strings"
	"testing"

	"github.com/idempotency/idempotency/internal/fingerprint"
)

func TestJSONKeepsTheWholeRequestOrRefusesIt(t *testing.T) {
	type request struct {
		Note   any
		Amount big.Int
	}
	const want = `{"Amount":5000,"Note":731234567890123457}`
	if got, err := fingerprint.JSON(request{731234567890123457, *big.NewInt(5000)}); string(got) != want {
		t.Errorf("got %s, %v, want %s", got, err, want)
	}
	if got, err := fingerprint.JSON(request{Note: struct{ cents int }{5}}); err == nil || !strings.Contains(err.Error(), "field Note") {
		t.Errorf("a value with no exported field gave %s, %v", got, err)
	}
}
