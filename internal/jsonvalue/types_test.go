package jsonvalue_test

import (
	"encoding/json"
	"fmt"
	"math/big"
	"strings"
	"time"
)

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

type (
	Charge struct {
		ID    string `json:"id"`
		Cents int    `json:"cents"`
	}
	Tree struct {
		Name     string
		Children []Tree `json:",omitempty"`
		Next     *Tree
	}
	Audit struct {
		By   string `json:",omitempty"`
		Note string `json:",omitempty"`
	}
	base struct{ Version uint8 }
	// Embeds has an embedded struct of each kind.
	Embeds struct {
		base
		*Audit
		Charge `json:"charge"`
	}
	Day   struct{ time.Time }
	Label string
	Blob  []byte
	// Sealed has no exported field.
	Sealed struct{ cents int }
)

// Money's IsZero is true of values that are not the zero Money.
type Money struct {
	Currency string
	Cents    int
}

func (m Money) IsZero() bool { return m.Cents == 0 }

// Level has text methods, with pointer receivers.
type Level int8

func (l *Level) MarshalText() ([]byte, error) { return fmt.Append(nil, "L", int8(*l)), nil }

func (l *Level) UnmarshalText(text []byte) error {
	_, err := fmt.Sscanf(string(text), "L%d", (*int8)(l))
	return err
}

// WriteOnly has a marshaler and no unmarshaler.
type WriteOnly struct{ text string }

func (w WriteOnly) MarshalText() ([]byte, error) { return []byte(w.text), nil }

// Lowered has an unmarshaler that alters it, and no marshaler.
type Lowered struct{ Text string }

func (l *Lowered) UnmarshalJSON(data []byte) error {
	var fields struct{ Text string }
	err := json.Unmarshal(data, &fields)
	l.Text = strings.ToLower(fields.Text)
	return err
}

// Derived has an unmarshaler that computes an unexported field, and no marshaler.
type Derived struct {
	Text   string
	length int
}

func (d *Derived) UnmarshalJSON(data []byte) error {
	var fields struct{ Text string }
	err := json.Unmarshal(data, &fields)
	*d = Derived{strings.TrimSpace(fields.Text), len(fields.Text)}
	return err
}

// Stamp embeds a marshaler, but has its own.
type Stamp struct {
	time.Time
	Note string
}

func (s Stamp) MarshalJSON() ([]byte, error) { return json.Marshal([]any{s.Time, s.Note}) }

func (s *Stamp) UnmarshalJSON(data []byte) error {
	return json.Unmarshal(data, &[]any{&s.Time, &s.Note})
}

// Legacy is a protobuf message as older generators wrote it.
type Legacy struct {
	Name             string `json:"name,omitempty"`
	XXX_unrecognized []byte `json:"-"` //nolint:revive // The generator's name.
}

type Amount struct{ Amount big.Int }
