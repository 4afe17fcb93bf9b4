package wire

import (
	"regexp"
	"strings"

	"github.com/idempotency/idempotency/internal/cow"
)

// credential matches the names of metadata that lets its holder act as somebody
// else. placeToken matches the tokens that only mark a place in a list.
var (
	credential = regexp.MustCompile(`cookie|authoriz|authentic|credential|secret|passw|session|jwt|token|bearer|[cx]srf|` +
		`(api|access|private|signing)[-_.]?key|(^|[-_.])(o?auth|otp|sid)($|[-_.])`)
	placeToken = regexp.MustCompile(`(^|[-_.]|next)(page|continuation|sync)[-_.]?token`)
)

// IsCredential reports whether metadata of that name may hold a credential.
func IsCredential(name string) bool {
	is, known := isCredential.Snapshot()[name]
	if !known {
		is, _ = isCredential.Add(name, credential.MatchString(placeToken.ReplaceAllString(strings.ToLower(name), "-")), 1024)
	}
	return is
}

// isCredential remembers the result for each name.
var isCredential cow.Map[string, bool]
