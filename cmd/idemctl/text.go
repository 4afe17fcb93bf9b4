package main

import (
	"encoding/json"
	"fmt"
	"io"
	"strconv"
	"strings"
	"text/tabwriter"
	"time"
	"unicode"
	"unicode/utf16"
	"unicode/utf8"
)

// Callers choose keys and often scopes, so nothing from a store reaches the
// output except through this file.

// text returns s as it is, or quoted if it cannot be printed or would not survive
// being given back as an argument. [unquote] undoes it.
func text(s string) string {
	if !utf8.ValidString(s) || strings.ContainsFunc(s, unprintable) || strings.HasPrefix(s, `"`) || strings.HasPrefix(s, "-") {
		return quote(s)
	}
	return s
}

// word is [text] for a table's cell, which people paste into a shell: it also
// quotes spaces and whatever a shell would act on.
func word(s string) string {
	special := func(r rune) bool {
		return !unicode.IsLetter(r) && !unicode.IsDigit(r) && !strings.ContainsRune("_@%+=:,./-", r)
	}
	if strings.ContainsFunc(s, special) {
		return quote(s)
	}
	return text(s)
}

// shellEscaper leaves nothing that a shell acts on, inside either kind of quotes.
var shellEscaper = strings.NewReplacer(`'`, `\x27`, `$`, `\x24`, "`", `\x60`, `!`, `\x21`)

func quote(s string) string { return shellEscaper.Replace(strconv.Quote(s)) }

// unquote reads an argument that may have been printed by [text] or [word].
func unquote(arg string) (string, error) {
	if !strings.HasPrefix(arg, `"`) {
		return arg, nil
	}
	return strconv.Unquote(arg)
}

func unprintable(r rune) bool { return !strconv.IsPrint(r) }

// oneLine makes a message safe to print, whatever it quotes.
func oneLine(message string) string {
	var b strings.Builder
	for _, r := range strings.Join(strings.Fields(message), " ") {
		if unprintable(r) {
			b.WriteString(strings.Trim(strconv.QuoteRune(r), "'"))
		} else {
			b.WriteRune(r)
		}
	}
	return b.String()
}

// marshalJSON escapes what JSON lets through but a terminal acts on, such as
// bidirectional overrides. The value is the same to a parser.
func marshalJSON(v any, indent string) (string, error) {
	var plain, b strings.Builder
	enc := json.NewEncoder(&plain)
	enc.SetEscapeHTML(false)
	enc.SetIndent("", indent)
	if err := enc.Encode(v); err != nil {
		return "", err
	}
	for _, r := range strings.TrimSuffix(plain.String(), "\n") {
		if r == '\n' || !unprintable(r) {
			b.WriteRune(r)
			continue
		}
		for _, unit := range utf16.AppendRune(nil, r) {
			fmt.Fprintf(&b, `\u%04x`, unit)
		}
	}
	return b.String(), nil
}

// print writes v under --json, and otherwise the rows.
func (a *app) print(v any, rows [][]string) error {
	if !a.json {
		return writeTable(a.stdout, rows)
	}
	out, err := marshalJSON(v, "  ")
	if err == nil {
		_, err = fmt.Fprintln(a.stdout, out)
	}
	return err
}

func writeTable(w io.Writer, rows [][]string) error {
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	for _, row := range rows {
		fmt.Fprintln(table, strings.Join(row, "\t"))
	}
	return table.Flush()
}

// shorten keeps the first n characters of s.
func shorten(s string, n int) string {
	for i := range s {
		n--
		if n < 0 {
			return s[:i] + "..."
		}
	}
	return s
}

func timestamp(t time.Time) string { return t.UTC().Format("2006-01-02T15:04:05.000Z") }

func roughly(d time.Duration) string { return d.Round(time.Second).String() }
