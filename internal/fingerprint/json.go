package fingerprint

import (
	"bytes"
	"encoding/json"

	"github.com/idempotency/idempotency/internal/jsonvalue"
)

// JSON returns v as JSON with no spacing, and with the members of each object in
// order of name. Numbers keep their digits. It fails, naming the field, for a value
// that JSON cannot tell from others: see [jsonvalue.MarshalRequest].
func JSON(v any) ([]byte, error) {
	text, err := jsonvalue.MarshalRequest(v)
	if err != nil {
		return nil, err
	}
	var tree any
	decoder := json.NewDecoder(bytes.NewReader(text))
	decoder.UseNumber()
	if err := decoder.Decode(&tree); err != nil {
		return nil, err
	}
	return json.Marshal(tree)
}
