package jsonvalue_test

import (
	"bytes"
	"encoding/json"
	"fmt"
	"math"
	"math/big"
	"math/rand/v2"
	"net/netip"
	"reflect"
	"testing"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/anypb"
	"google.golang.org/protobuf/types/known/emptypb"
	"google.golang.org/protobuf/types/known/structpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/idempotency/idempotency/internal/dev/testpb"
	"github.com/idempotency/idempotency/internal/jsonvalue"
)

// generator makes types, and values of them. It uses few values, so that two are often nearly equal.
type generator struct{ *rand.Rand }

func pick[T any](g generator, from ...T) T { return from[g.IntN(len(from))] }

// samples has the values of the types that cannot be filled in field by field.
var samples = func() map[reflect.Type][]any {
	unknown := &testpb.Request{Amount: 1}
	unknown.ProtoReflect().SetUnknown([]byte("\x98\x06\x07"))
	noon := time.Date(2026, 3, 1, 12, 0, 0, 5, time.UTC)
	byType := map[reflect.Type][]any{}
	for _, v := range []any{
		false, true, 0, -1, 731234567890123457, int8(0), int8(-128), uint8(0), uint8(200), uint64(0), uint64(math.MaxUint64),
		0.0, 0.1, 1e21, math.NaN(), math.Inf(-1), float32(0), float32(0.1), float32(math.Inf(1)),
		"", "a", "<\u2028\"é", "\xff", "\xfe", "null", Label(""), Label("\xc3"), Level(0), Level(3),
		json.Number(""), json.Number("1.50"), json.RawMessage(nil), json.RawMessage(`{"b": "<", "a": 1}`), json.RawMessage(`7`),
		*big.NewInt(0), *big.NewInt(5), *new(big.Int).Lsh(big.NewInt(-5), 100), netip.Addr{}, netip.MustParseAddr("192.0.2.1"),
		time.Time{}, noon, noon.Add(time.Hour).In(time.FixedZone("CET", 3600)), noon.Add(time.Minute).In(time.FixedZone("LMT", 1172)),
		Sealed{}, Sealed{2500}, WriteOnly{"a"}, WriteOnly{"b"}, Lowered{}, Lowered{"A"},
		(*testpb.Request)(nil), &testpb.Request{}, &testpb.Request{Amount: 1}, unknown, &testpb.Request{Nested: unknown},
		&testpb.Request{Source: &testpb.Request_Card{}}, &testpb.Request{Items: []*testpb.Request{{Source: &testpb.Request_Card{Card: "c"}}}},
		&testpb.Request{Extra: must(anypb.New(unknown)), Rate: new(0.0), SentAt: timestamppb.New(noon), Labels: map[string]string{"a": ""}},
		&emptypb.Empty{}, (*structpb.Value)(nil), structpb.NewStringValue("a"), must(structpb.NewValue(map[string]any{"a": nil})),
	} {
		byType[reflect.TypeOf(v)] = append(byType[reflect.TypeOf(v)], v)
	}
	return byType
}()

func typesOf(values ...any) (types []reflect.Type) {
	for _, v := range values {
		types = append(types, reflect.TypeOf(v))
	}
	return types
}

var (
	keyTypes  = typesOf("", 0, uint64(0), int8(0), Level(0), netip.Addr{})
	leafTypes = typesOf(
		false, 0, int8(0), uint8(0), uint64(0), 0.0, float32(0), "", Label(""), Level(0), []byte{}, Blob{}, struct{}{},
		json.Number(""), json.RawMessage{}, big.Int{}, &big.Int{}, netip.Addr{}, time.Time{},
		Charge{}, Tree{}, Embeds{}, Money{}, Lowered{}, Amount{}, Sealed{}, WriteOnly{}, map[string]any{},
		&testpb.Request{}, &testpb.Request{}, &emptypb.Empty{}, &structpb.Value{},
	)
)

func (g generator) typ(depth int) reflect.Type {
	if depth == 0 {
		return pick(g, leafTypes...)
	}
	elem := g.typ(g.IntN(depth))
	switch g.IntN(8) {
	case 0:
		return reflect.PointerTo(elem)
	case 1:
		return reflect.SliceOf(elem)
	case 2:
		return reflect.ArrayOf(g.IntN(3), elem)
	case 3:
		return reflect.MapOf(pick(g, keyTypes...), elem)
	}
	fields := make([]reflect.StructField, 1+g.IntN(3))
	for i := range fields {
		tag := pick(g, "", "", "", "", "", "", "a", "A", "F0", "-", `é<`, "it's") + pick(g, ",", ",omitempty", ",omitzero", ",string", ",omitempty,omitzero,string")
		fields[i] = reflect.StructField{Name: fmt.Sprint("F", i), Type: g.typ(g.IntN(depth)), Tag: reflect.StructTag(fmt.Sprintf("json:%q", tag))}
	}
	return reflect.StructOf(fields)
}

func (g generator) value(t reflect.Type) reflect.Value {
	v := reflect.New(t).Elem()
	g.fill(v, 6)
	return v
}

func (g generator) fill(v reflect.Value, depth int) {
	if from := samples[v.Type()]; from != nil {
		v.Set(reflect.ValueOf(pick(g, from...)))
		return
	}
	if v.Kind() != reflect.Struct && v.Kind() != reflect.Array && (depth <= 0 || g.IntN(4) == 0) {
		return
	}
	switch v.Kind() {
	case reflect.Pointer:
		v.Set(reflect.New(v.Type().Elem()))
		g.fill(v.Elem(), depth-1)
	case reflect.Interface:
		v.Set(reflect.ValueOf(pick[any](g, 731234567890123457, 731234567890123458, "a", *big.NewInt(5), *big.NewInt(5000))))
	case reflect.Struct:
		for _, field := range v.Fields() {
			g.fill(field, depth-1)
		}
	case reflect.Map:
		v.Set(reflect.MakeMap(v.Type()))
		for range g.IntN(3) {
			key, value := g.value(v.Type().Key()), reflect.New(v.Type().Elem()).Elem()
			if key.Kind() == reflect.String {
				key.SetString(pick(g, "", "a", "<", "$bytes"))
			}
			g.fill(value, depth-1)
			v.SetMapIndex(key, value)
		}
	default:
		if v.Kind() == reflect.Slice {
			size := g.IntN(3)
			v.Set(reflect.MakeSlice(v.Type(), size, size))
		}
		for i := range v.Len() {
			g.fill(v.Index(i), depth-1)
		}
	}
}

// equal is the package's "equal". If lax, it is that of a request.
func equal(x, y reflect.Value, lax bool) bool {
	if lax && isBlank(x) && isBlank(y) {
		return true
	}
	if x.CanInterface() && x.Kind() != reflect.Interface {
		switch a := x.Interface().(type) {
		case proto.Message:
			return proto.Equal(a, y.Interface().(proto.Message))
		case time.Time:
			b := y.Interface().(time.Time)
			_, offsetA := a.Zone()
			_, offsetB := b.Zone()
			return a.Equal(b) && (offsetA == offsetB || offsetA%60 != 0)
		case big.Int:
			return a.Cmp(new(y.Interface().(big.Int))) == 0
		}
	}
	if x.CanFloat() {
		return x.Float() == y.Float() || math.IsNaN(x.Float()) && math.IsNaN(y.Float())
	}
	same := true
	switch x.Kind() {
	case reflect.Pointer, reflect.Interface:
		if x.IsNil() || y.IsNil() {
			return x.IsNil() == y.IsNil()
		}
		return x.Elem().Type() == y.Elem().Type() && equal(x.Elem(), y.Elem(), lax)
	case reflect.Struct:
		for i := range x.NumField() {
			same = same && equal(x.Field(i), y.Field(i), lax)
		}
	case reflect.Map:
		same = x.IsNil() == y.IsNil() && x.Len() == y.Len()
		for key, value := range x.Seq2() {
			same = same && y.MapIndex(key).IsValid() && equal(value, y.MapIndex(key), lax)
		}
	case reflect.Slice, reflect.Array:
		same = x.Len() == y.Len() && (x.Kind() == reflect.Array || x.IsNil() == y.IsNil())
		for i := 0; same && i < x.Len(); i++ {
			same = equal(x.Index(i), y.Index(i), lax)
		}
	default:
		same = x.Equal(y)
	}
	return same
}

// isBlank reports whether v is nil, empty, or a pointer to such a value.
func isBlank(v reflect.Value) bool {
	switch v.Kind() {
	case reflect.Pointer:
		return v.IsNil() || isBlank(v.Elem())
	case reflect.Slice, reflect.Map:
		return v.Len() == 0
	default:
		return false
	}
}

// forTypes calls test with the same few thousand types each time.
func forTypes(test func(g generator, t reflect.Type)) {
	for seed := range uint64(5000) {
		g := generator{rand.New(rand.NewPCG(seed, 0))}
		test(g, g.typ(g.IntN(4)))
	}
}

func readsAs(data []byte, unmarshal func([]byte, any) error, want reflect.Value) bool {
	got := reflect.New(want.Type())
	return unmarshal(data, got.Interface()) == nil && equal(want, got.Elem(), false)
}

func TestValuesComeBackEqual(t *testing.T) {
	var accepted, plainFails int
	forTypes(func(g generator, typ reflect.Type) {
		if jsonvalue.Check(typ) != nil {
			return
		}
		accepted++
		v := g.value(typ)
		data, err := jsonvalue.Marshal(v.Interface())
		if err != nil || !readsAs(data, jsonvalue.Unmarshal, v) {
			t.Fatalf("%#v was written as %s, %v, and read with %v", v, data, err, jsonvalue.Unmarshal(data, reflect.New(typ).Interface()))
		}
		if again := must(jsonvalue.Marshal(v.Interface())); !bytes.Equal(again, data) {
			t.Fatalf("%#v was written as %s and then as %s", v, data, again)
		}
		if err := jsonvalue.Fits(jsonvalue.Shape(typ), data); err != nil {
			t.Fatalf("%s does not fit its shape %s: %v", data, jsonvalue.Shape(typ), err)
		}

		// Older releases use plain encoding/json, and share the store.
		plain, err := json.Marshal(v.Interface())
		if err == nil && json.Unmarshal(plain, reflect.New(typ).Interface()) == nil {
			if err := jsonvalue.Unmarshal(plain, reflect.New(typ).Interface()); err != nil {
				t.Fatalf("encoding/json reads %s as a %v, but Unmarshal says %v", plain, typ, err)
			}
		}
		if err != nil || !readsAs(plain, json.Unmarshal, v) {
			plainFails++
		} else if !readsAs(plain, jsonvalue.Unmarshal, v) || !readsAs(data, json.Unmarshal, v) {
			t.Fatalf("%#v is %s to encoding/json and %s here, and one cannot read the other's", v, plain, data)
		}
	})
	t.Logf("plain encoding/json alters or rejects %d of %d values", plainFails, accepted)
	if accepted < 3000 || plainFails < 500 {
		t.Error("the generator no longer covers enough")
	}
}

func TestRequestsThatDifferAreWrittenDifferently(t *testing.T) {
	var differing, plainFails int
	forTypes(func(g generator, typ reflect.Type) {
		x, y := g.value(typ), g.value(typ)
		dataX, errX := jsonvalue.MarshalRequest(x.Interface())
		dataY, errY := jsonvalue.MarshalRequest(y.Interface())
		plainX, plainErr := json.Marshal(x.Interface())
		plainY, _ := json.Marshal(y.Interface())
		if plainErr == nil && jsonvalue.Check(typ) == nil && readsAs(plainX, json.Unmarshal, x) && !bytes.Equal(dataX, plainX) {
			t.Fatalf("%#v is now %s, %v, and its stored fingerprints are of %s", x, dataX, errX, plainX)
		}
		if errX != nil || errY != nil || equal(x, y, true) {
			return
		}
		differing++
		if bytes.Equal(dataX, dataY) {
			t.Fatalf("%#v and %#v are both %s", x, y, dataX)
		}
		if plainErr == nil && bytes.Equal(plainX, plainY) {
			plainFails++
		}
	})
	t.Logf("plain encoding/json confuses %d of %d pairs", plainFails, differing)
	if differing < 2000 || plainFails < 50 {
		t.Error("the generator no longer covers enough")
	}
}

// Data of one type is read as another, as after a change to the program.
func TestShapeAcceptsWhatItsTypeDoes(t *testing.T) {
	fitting := 0
	forTypes(func(g generator, typ reflect.Type) {
		data, err := jsonvalue.Marshal(g.value(g.typ(g.IntN(2))).Interface())
		if err != nil || jsonvalue.Check(typ) != nil {
			return
		}
		readErr, fitErr := jsonvalue.Unmarshal(data, reflect.New(typ).Interface()), jsonvalue.Fits(jsonvalue.Shape(typ), data)
		if readErr == nil {
			fitting++
		}
		if readErr == nil && fitErr != nil {
			t.Fatalf("%s is a %v, but does not fit its shape: %v", data, typ, fitErr)
		}
	})
	if fitting < 100 {
		t.Errorf("only %d values fitted another type", fitting)
	}
}
