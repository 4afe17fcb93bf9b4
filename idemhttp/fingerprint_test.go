package idemhttp

import (
	"bytes"
	"encoding/hex"
	"encoding/json"
	"net/http"
	"net/http/httptest"
	"reflect"
	"testing"
)

// Digests are stored, so every later release must give the same ones.
func TestDigestsNeverChange(t *testing.T) {
	for _, c := range []struct{ contentType, body, want string }{
		{"text/plain", "pay", "cdeaa611ffc1e70ea02b5341fc7c0116"},
		{"application/json", `{"b": [1.0, {"d": null, "C": "é"}], "a": {"long": "` + string(bytes.Repeat([]byte("x"), 300)) + `"}}`, "6e9872dd956190f2ebb0717bef338057"},
		{"multipart/form-data; boundary=b", "--b\r\nContent-Disposition: form-data; name=to\r\n\r\nann\r\n--b--\r\n", "d2ea9d2b722646e2db61a0cc5d5efa32"},
	} {
		r := httptest.NewRequest(http.MethodPost, "/charges?dry=1", nil)
		r.Header.Set("Content-Type", c.contentType)
		if digest := sumOf(r, []byte(c.body), false).GoOrder; hex.EncodeToString(digest[:]) != c.want {
			t.Errorf("%s: got %x, want %s", c.contentType, digest, c.want)
		}
	}
}

// Spacing never counts, and texts that match are decoded alike.
func FuzzJSON(f *testing.F) {
	f.Add([]byte(`{"a":[1,"\\\""],"b":{"c":-1E+3}}`), []byte(`{"b":{"c":-1E+3},"a":[1,"\\\""]}`))
	f.Add([]byte(`{"a":1,"a":[[],{}]}`), []byte(`{"a":[[],{}],"a":1}`))
	decode := func(text []byte) (v any, ok bool) {
		decoder := json.NewDecoder(bytes.NewReader(text))
		decoder.UseNumber()
		ok = json.Valid(text) && decoder.Decode(&v) == nil
		return v, ok
	}
	f.Fuzz(func(t *testing.T, a, b []byte) {
		sortedA, okA := appendJSON(nil, a)
		if spaced := new(bytes.Buffer); len(a) < 1000 && json.Indent(spaced, a, "\t", " ") == nil {
			if again, _ := appendJSON(nil, spaced.Bytes()); !okA || !bytes.Equal(sortedA, again) {
				t.Errorf("%q does not match %q", a, spaced)
			}
		}
		if sortedB, okB := appendJSON(nil, b); okA && okB && bytes.Equal(sortedA, sortedB) {
			valueA, validA := decode(a)
			if valueB, validB := decode(b); validA != validB || !reflect.DeepEqual(valueA, valueB) {
				t.Errorf("%q matches %q", a, b)
			}
		}
	})
}
