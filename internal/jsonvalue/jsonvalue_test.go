package jsonvalue_test

import (
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"math/big"
	"reflect"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	opaquepb "google.golang.org/protobuf/cmd/protoc-gen-go/testdata/nameclash/test_name_clash_opaque3"
	"google.golang.org/protobuf/types/dynamicpb"
	"google.golang.org/protobuf/types/known/structpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/idempotency/idempotency/internal/dev/testpb"
	"github.com/idempotency/idempotency/internal/jsonvalue"
)

func wantError(t *testing.T, what any, err error, want string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), want) || len(err.Error()) > 700 {
		t.Errorf("%v: got %v, want an error with %q", what, err, want)
	}
}

func TestRefusedTypes(t *testing.T) {
	type Self struct {
		*Self
		N int
	}
	type Note struct{ Note string }
	type Dated struct {
		time.Time
		Note string
	}
	for want, v := range map[string]any{
		"field Rows.Extra: interface {} is an interface": struct {
			Rows []struct{ Extra map[string]any }
		}{},
		"field Err: error is an interface":                   struct{ Err error }{},
		"jsonvalue_test.Sealed has no exported field":        Sealed{},
		"field Sealed: the embedded jsonvalue_test.Sealed":   struct{ Sealed }{},
		"field C: JSON has no form for a chan int":           struct{ C chan int }{},
		"field F: JSON has no form for a func()":             struct{ F func() }{},
		"no form for a complex128":                           1i,
		"field W: jsonvalue_test.WriteOnly has a marshaler":  struct{ W WriteOnly }{},
		"no form for a map key of type float64":              map[float64]int{},
		"map key of type time.Time does not come back":       map[time.Time]int{},
		"map key of type jsonvalue_test.WriteOnly":           map[WriteOnly]int{},
		"field P: **int is a pointer to a pointer":           struct{ P **int }{},
		"field F: big.Float loses its precision":             struct{ F *big.Float }{},
		"Dated gets its marshaler from the embedded":         Dated{},
		"embedded time.Time, which leaves out":               struct{ Dated }{},
		"cannot be read through its embedded *big.Int":       struct{ *big.Int }{},
		"field Self: the embedded *jsonvalue_test.Self":      Self{},
		"field base: the embedded *jsonvalue_test.base":      struct{ *base }{},
		"field Request: the embedded *testpb.Request is a p": struct{ *testpb.Request }{},
		"field M: a dynamicpb.Message":                       struct{ M *dynamicpb.Message }{},
		`field Note.Note: Audit.Note has the JSON name "Note"`: struct {
			Audit
			Note
		}{},
		`field By: Audit.By has the JSON name "By"`: struct {
			Audit
			By string
		}{},
	} {
		typ := reflect.TypeOf(v)
		wantError(t, typ, jsonvalue.Check(typ), want)
		_, err := jsonvalue.Marshal(v)
		wantError(t, typ, err, want)
		wantError(t, typ, jsonvalue.Unmarshal([]byte("{}"), reflect.New(typ).Interface()), want)
	}
}

// What one release stores, every later release reads.
func TestStoredForms(t *testing.T) {
	type locked struct {
		sync.Mutex
		N int
		C chan int `json:"-"`
	}
	type omitting struct {
		List []int `json:",omitempty"`
		Paid Money `json:",omitzero"`
	}
	noon := time.Date(2026, 3, 1, 12, 0, 0, 0, time.UTC)
	for want, v := range map[string]any{
		`{}`:                       struct{}{},
		`{"Amount":5000}`:          Amount{*big.NewInt(5000)},
		`{"a":5}`:                  map[string]big.Int{"a": *big.NewInt(5)},
		`{"$bytes":"Yf8="}`:        "a\xff",
		`["NaN","+Inf","-Inf"]`:    []float64{math.NaN(), math.Inf(1), math.Inf(-1)},
		`[{"$null":[]},null]`:      []*[]int{new([]int), nil},
		`[null,1.50]`:              []json.Number{"", "1.50"},
		`{"b": "<"}`:               json.RawMessage(`{"b": "<"}`),
		`{"N":1}`:                  &locked{N: 1},
		`"2026-03-01T12:00:00Z"`:   Day{noon},
		`["2026-03-01T12:00:00Z"]`: []time.Time{noon.In(time.FixedZone("LMT", 1172))},
		`{"Text":"abc"}`:           Derived{"abc", 3},
		`{"Text":" a"}`:            Derived{Text: " a"},
		`["EgFj"]`:                 []*testpb.Request{{Source: &testpb.Request_Card{Card: "c"}}},
		`["CAc="]`:                 []*opaquepb.M0{opaquepb.M0_builder{I1: 7}.Build()},
		`[{"seconds":5}]`:          []*timestamppb.Timestamp{{Seconds: 5}},
		`[{"$null":[]}]`:           []*structpb.Value{structpb.NewNullValue()},

		`["2026-03-01T12:00:00Z","n"]`:                    Stamp{noon, "n"},
		`{"XXX_unrecognized":"CAE="}`:                     Legacy{XXX_unrecognized: []byte{8, 1}},
		`{"List":[],"Paid":{"Currency":"EUR","Cents":0}}`: omitting{[]int{}, Money{Currency: "EUR"}},
	} {
		got, err := jsonvalue.Marshal(v)
		if string(got) != want || !readsAs([]byte(want), jsonvalue.Unmarshal, reflect.ValueOf(v)) {
			t.Errorf("%#v is written as %s, %v; it should be written as, and read from, %s", v, got, err, want)
		}
	}
}

func TestUnexportedFieldsAreLost(t *testing.T) {
	type result struct{ Kept, lost int }
	got := result{9, 9}
	if err := jsonvalue.Unmarshal(must(jsonvalue.Marshal(result{1, 2})), &got); err != nil || got != (result{Kept: 1}) {
		t.Errorf("got %v, %v", got, err)
	}
}

func TestValuesWithNoForm(t *testing.T) {
	cycle := &Tree{}
	cycle.Next = cycle
	for want, v := range map[string]any{
		"field Next.Next.":                 cycle,
		`field [0]: the map key "\xff"`:    []map[string]int{{"\xff": 1}},
		"field N: json: invalid number":    struct{ N json.Number }{"x"},
		"field At: json: error calling":    struct{ At time.Time }{time.Date(10_000, 1, 1, 0, 0, 0, 0, time.UTC)},
		`field ["a"]: json: error calling`: map[string]json.RawMessage{"a": []byte("{")},
		"is reserved":                      &map[string][]int{"$null": {}},
		"is nil":                           nil,
	} {
		_, err := jsonvalue.Marshal(v)
		wantError(t, want, err, want)
	}
}

func TestDataThatDoesNotFit(t *testing.T) {
	type order struct {
		Charges []Charge        `json:",omitempty"`
		Pair    *[2]int8        `json:",omitempty"`
		ByID    map[uint8]bool  `json:",omitempty"`
		At      time.Time       `json:",omitzero"`
		Total   big.Int         `json:",omitzero"`
		Count   int             `json:",omitempty,string"`
		Request *testpb.Request `json:",omitempty"`
		Hidden  *opaquepb.M0    `json:",omitempty"`
	}
	for data, want := range map[string]string{
		`{"Charges":[{"id":"a","amount":4200}]}`:    "field Charges[0].amount: the type has no such member",
		`{"Charges":[{"id":"a"}]}`:                  "field Charges[0].cents: it is missing",
		`{"Charges":[{"id":null,"cents":1}]}`:       "field Charges[0].id: got null that does not fit string",
		`{"Charges":[{"id":{},"cents":1}]}`:         "field Charges[0].id: got an object",
		`{"Charges":[{"id":"a","cents":1.5}]}`:      "field Charges[0].cents: got a number that does not fit int",
		`{"Charges":[{"id":"","ID":"","cents":1}]}`: "field Charges[0].id",
		`{"Charges":[null]}`:                        "field Charges[0]: got null",
		`{"Charges":{}}`:                            "field Charges: got an object",
		`{"Pair":[1]}`:                              "field Pair: got 1 items, want 2",
		`{"Pair":[1,2,3]}`:                          "field Pair: got 3 items, want 2",
		`{"Pair":[1,200]}`:                          "field Pair[1]: got a number that does not fit int8",
		`{"ByID":{"256":true}}`:                     `field ByID["256"]`,
		`{"At":null}`:                               "field At: got null",
		`{"At":"noon"}`:                             "field At: time.Time cannot read it",
		`{"Total":null}`:                            "field Total: got null",
		`{"Total":{}}`:                              "field Total: big.Int cannot read it",
		`{"Count":1}`:                               "field Count: got a number that does not fit quoted int",
		`{"Request":{"cents":1}}`:                   "field Request.cents",
		`{"Request":"?"}`:                           "field Request: got a string",
		`{"Hidden":{}}`:                             "field Hidden: got an object",
		`null`:                                      "got null",
		`{} {}`:                                     "not JSON",
		``:                                          "not JSON",
	} {
		into := order{Count: 7}
		wantError(t, data, jsonvalue.Unmarshal([]byte(data), &into), want)
		wantError(t, data, jsonvalue.Fits(jsonvalue.Shape(reflect.TypeOf(into)), []byte(data)), want)
		if !reflect.DeepEqual(into, order{Count: 7}) {
			t.Errorf("%s left %v", data, into)
		}
	}
	wantError(t, "embedded", jsonvalue.Unmarshal([]byte(`{"id":"a"}`), new(struct{ *Charge })), "field cents: it is missing")
	wantError(t, "no pointer", jsonvalue.Unmarshal([]byte(`1`), 1), "must be a pointer")
}

func TestOperatorsJSONMayDifferInCaseAndSpacing(t *testing.T) {
	var got Charge
	if err := jsonvalue.Unmarshal([]byte(` { "Cents" : 5, "ID": "a" }`+"\n"), &got); err != nil || got != (Charge{"a", 5}) {
		t.Errorf("got %v, %v", got, err)
	}
}

// Shapes are stored, so every later release must read these.
func TestShapes(t *testing.T) {
	type scalars struct {
		B []byte
		N json.Number
		T time.Time
		I *big.Int
		R json.RawMessage
		L Level
		Q *uint64 `json:"q,string,omitempty"`
	}
	for want, v := range map[string]any{
		`{"id":string,"cents":int}`: Charge{},
		`{}`:                        struct{}{},
		`map[int8][][2]float32`:     map[int8][][2]float32{},
		`[]*message{"seconds"?:int64,"nanos"?:int32}`:                                        []*timestamppb.Timestamp{},
		`{"Name":string,"Children"?:[]any,"Next":*any}`:                                      Tree{},
		`{"Version":uint8,"By"?:string,"Note"?:string,"charge":{"id":string,"cents":int}}`:   Embeds{},
		`{"B":bytes,"N":number,"T":time,"I":*bigint,"R":any,"L":string,"q"?:*quoted uint64}`: scalars{},
	} {
		if got := jsonvalue.Shape(reflect.TypeOf(v)); got != want {
			t.Errorf("the shape of %T is %s, want %s", v, got, want)
		}
		if err := jsonvalue.Fits(want, must(jsonvalue.Marshal(v))); err != nil {
			t.Errorf("%s: %v", want, err)
		}
	}
	for _, shape := range []string{"", "decimal", "int ", "[x]int", "[", "map[bytes]int", "map[any]int", `{"a"int}`, `{"a":int`, `{"a":int,}`, `{a:int}`, "*"} {
		wantError(t, shape, jsonvalue.Fits(shape, []byte("1")), "cannot read the shape")
	}
}

func TestLargeShapesAreCut(t *testing.T) {
	wide := func(n int, of reflect.Type) reflect.Type {
		fields := make([]reflect.StructField, n)
		for i := range fields {
			fields[i] = reflect.StructField{Name: fmt.Sprint("Field", i), Type: of}
		}
		return reflect.StructOf(fields)
	}
	charge := reflect.TypeFor[Charge]()
	for end, typ := range map[string]reflect.Type{
		`"Field4":any}}`:     wide(5, wide(5, wide(5, charge))),
		`"Field35":any,...}`: wide(100, charge),
	} {
		shape := jsonvalue.Shape(typ)
		if len(shape) > 512 || !strings.HasSuffix(shape, end) {
			t.Errorf("got %d bytes, which should end in %s: %s", len(shape), end, shape)
		}
		if err := jsonvalue.Fits(shape, must(jsonvalue.Marshal(reflect.Zero(typ).Interface()))); err != nil {
			t.Errorf("%s: %v", shape, err)
		}
		wantError(t, shape, jsonvalue.Fits(shape, []byte(`{}`)), "field Field0: it is missing")
	}
}

func TestRequests(t *testing.T) {
	type dated struct {
		At time.Time `json:",omitzero"`
	}
	for want, v := range map[string]any{
		`{}`:                               dated{time.Time{}.In(time.FixedZone("UTC", 0))},
		`null`:                             nil,
		`{"Amount":5000}`:                  Amount{*big.NewInt(5000)},
		`{"id":731234567890123457}`:        map[string]any{"id": 731234567890123457},
		`["a",5]`:                          []any{WriteOnly{"a"}, *big.NewInt(5)},
		`[3,"L3"]`:                         []any{Level(3), new(Level(3))},
		`[{"Source":{"Card":"c"}},"CAc="]`: []any{&testpb.Request{Source: &testpb.Request_Card{Card: "c"}}, opaquepb.M0_builder{I1: 7}.Build()},
	} {
		if got, err := jsonvalue.MarshalRequest(v); string(got) != want {
			t.Errorf("%#v is written as %s, %v, want %s", v, got, err, want)
		}
	}
	var cycle any
	cycle = &cycle
	for want, v := range map[string]any{
		`field ["a"][0]: jsonvalue_test.Sealed has no exported`: map[string]any{"a": []any{Sealed{1}}},
		"field Err: errors.errorString has no exported":         struct{ Err error }{errors.New("a")},
		"field W: the marshaler":                                struct{ W WriteOnly }{WriteOnly{"\xff"}},
		"field F: json: unsupported value: NaN":                 struct{ F float64 }{math.NaN()},
		"two map keys":                                          map[*WriteOnly]int{{"a"}: 1, {"a"}: 2},
		"contains itself":                                       cycle,
	} {
		_, err := jsonvalue.MarshalRequest(v)
		wantError(t, want, err, want)
	}
}

func BenchmarkRoundTrip(b *testing.B) {
	charges := slices.Repeat([]Charge{{"ch_8f14e45fceea167a", 12_500}}, 10)
	run := func(name string, marshal func(any) ([]byte, error), unmarshal func([]byte, any) error) {
		b.Run(name, func(b *testing.B) {
			for b.Loop() {
				must(0, unmarshal(must(marshal(charges)), new([]Charge)))
			}
		})
	}
	run("jsonvalue", jsonvalue.Marshal, jsonvalue.Unmarshal)
	run("plain", json.Marshal, json.Unmarshal)
}

func TestCheckWholeRefusesAFieldThatWouldComeBackZero(t *testing.T) {
	type account struct {
		Bank string
		iban string
	}
	type tagged struct {
		Cents int
		IBAN  string `json:"-"`
	}
	type dated struct {
		time.Time
		note string
	}
	type locked struct {
		sync.Mutex
		Cents int
		mu    sync.RWMutex
		_     int
	}
	for _, c := range []struct {
		value any
		field string // or "" if the type loses nothing
	}{
		{account{iban: "x"}, "iban"},
		{&tagged{}, "IBAN"},
		{struct{ To map[string][]*account }{}, "To.iban"},
		{struct{ account }{}, "account.iban"},
		{dated{note: "x"}, "note"},
		{&locked{mu: sync.RWMutex{}}, ""},
		{struct{ time.Time }{}, ""},
		{struct {
			At      time.Time
			Amount  *big.Int
			Request *testpb.Request
		}{}, ""},
	} {
		typ := reflect.TypeOf(c.value)
		if err := jsonvalue.Check(typ); err != nil {
			t.Errorf("%v is refused as a result: %v", typ, err)
		}
		err := jsonvalue.CheckWhole(typ)
		if (err == nil) != (c.field == "") || err != nil && !strings.HasPrefix(err.Error(), "field "+c.field+":") {
			t.Errorf("%v: got %v, want the field %q", typ, err, c.field)
		}
	}
}
