package compat_test

import (
	"errors"
	"maps"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
)

const (
	apidiff = "golang.org/x/exp/cmd/apidiff@v0.0.0-20261014143641-f0251eb4aa3e"
	buf     = "github.com/bufbuild/buf/cmd/buf@v1.75.0"

	module       = "github.com/idempotency/idempotency"
	optionsProto = "proto/idempotency/v1/options.proto"
)

func TestAPI(t *testing.T) {
	old, tree := checkOut(t, latestRelease), workingTree(t)
	for name, change := range unexplained(breakingChanges(t, old, tree), read(t, tree, "CHANGELOG.md")) {
		t.Errorf("%s\nUndo this, or give the step under \"Unreleased\", \"Upgrading\" in CHANGELOG.md and name `%s` in it.", change, name)
	}
}

func TestAPICheckNeedsAStepForEachBreak(t *testing.T) {
	old, broken := checkOut(t, latestRelease), checkOut(t, latestRelease)
	for _, edit := range []struct{ file, from, to string }{
		{"guard.go", "Guard) Stats()", "Guard) Stats(...int)"},
		{"store/store.go", "HeldOnly bool", "HeldOnly bool; Added []int"},
		{"store/store.go", "type Token", "type Compatible int\ntype Token"},
		{optionsProto, "google.protobuf.Duration grace = 10;", ""},
		{optionsProto, "bool off =", "bool disabled ="},
		{optionsProto, "policy = 71563", "policy = 71564"},
	} {
		edited := strings.Replace(read(t, broken, edit.file), edit.from, edit.to, 1)
		check(t, os.WriteFile(filepath.Join(broken, edit.file), []byte(edited), 0o600))
	}
	for _, dir := range []string{"gateway", "examples", "internal/cmd"} {
		check(t, os.RemoveAll(filepath.Join(broken, dir)))
	}
	changes := breakingChanges(t, old, broken)

	all := []string{"Guard.Stats", "disabled", "gateway", "grace", "off", "policy", "store.Query"}
	steps := "Change `" + strings.Join(all, "`, `") + "`.\n"
	const unreleased, released = "# Changelog\n## Unreleased\n", "## A release\n"
	for changelog, want := range map[string][]string{
		"":                                     all,
		unreleased + "### Upgrading\n" + steps: nil,
		unreleased + "### Upgrading\n#### Servers\n" + steps + released:                      nil,
		unreleased + "### Upgrading\n\n### Changed\n" + steps:                                all,
		unreleased + "### Upgrading\n" + released + "### Upgrading\n" + steps:                all,
		released + "### Upgrading\n" + steps:                                                 all,
		unreleased + "### Upgrading\nChange `Guard.Stats`, `Guard.Close` and the gateway.\n": all[1:],
	} {
		if got := slices.Sorted(maps.Keys(unexplained(changes, changelog))); !slices.Equal(got, want) {
			t.Errorf("with the changelog %q, the check fails on %q, want %q", changelog, got, want)
		}
	}
}

// changes has a tool's description of each break, by the name of what broke.
type changes map[string]string

// unexplained leaves out the changes that the "Upgrading" part of the "Unreleased"
// section names in backquotes. A release's own steps excuse nothing.
func unexplained(all changes, changelog string) changes {
	steps := section(section(changelog, "##", "Unreleased"), "###", "Upgrading")
	left := maps.Clone(all)
	maps.DeleteFunc(left, func(name, _ string) bool { return strings.Contains(steps, "`"+name+"`") })
	return left
}

// section returns the text from a Markdown heading to the next of the same level.
func section(text, level, title string) string {
	_, rest, _ := strings.Cut("\n"+text, "\n"+level+" "+title+"\n")
	body, _, _ := strings.Cut("\n"+rest, "\n"+level+" ")
	return body
}

func breakingChanges(t *testing.T, old, tree string) changes {
	found := goChanges(t, old, tree)
	maps.Copy(found, protoChanges(t, old, tree))
	return found
}

// goChanges names things as a user's code does: "Guard.Close", "pgstore.New" or
// "gateway". apidiff passes over internal packages by itself.
func goChanges(t *testing.T, old, tree string) changes {
	export := func(dir string) string {
		file := filepath.Join(t.TempDir(), "api")
		run(t, dir, "go", "run", apidiff, "-m", "-w", file, module)
		return file
	}
	found := changes{}
	for line := range strings.Lines(run(t, tree, "go", "run", apidiff, "-m", "-incompatible", export(old), export(tree))) {
		// As in "- ./store/pgstore.(*Store).Close: removed".
		subject, _, _ := strings.Cut(strings.TrimPrefix(line, "- "), ": ")
		subject, _, _ = strings.Cut(subject, ", method set of")
		if !strings.Contains(subject, "/examples/") {
			found[strings.NewReplacer("(", "", "*", "", ")", "").Replace(path.Base(subject))] = strings.TrimSpace(line)
		}
	}
	return found
}

var (
	// protoNames find what a message of buf is about. The first that matches wins.
	protoNames = []*regexp.Regexp{regexp.MustCompile(`name (?:from )?"(\w+)"`), regexp.MustCompile(`"([a-zA-Z][\w.]*)"`), regexp.MustCompile(`.+`)}
	// extension matches the first field of an extend block.
	extension = regexp.MustCompile(`(?m)^extend .*\n(?:\s*//.*\n)*.* ((\w+) = \d+;)`)
)

func protoChanges(t *testing.T, old, tree string) changes {
	bin := t.TempDir()
	install := exec.CommandContext(t.Context(), "go", "install", buf)
	install.Env = append(os.Environ(), "GOBIN="+bin)
	if out, err := install.CombinedOutput(); err != nil {
		t.Fatalf("%s: %v\n%s", install, err, out)
	}
	out, err := command(t, tree, filepath.Join(bin, "buf"), "breaking", "proto", "--against", filepath.Join(old, "proto")).CombinedOutput()
	const foundChanges = 100
	if exit, ok := errors.AsType[*exec.ExitError](err); err != nil && (!ok || exit.ExitCode() != foundChanges) {
		t.Fatalf("buf breaking: %v\n%s", err, out)
	}
	found := changes{}
	for line := range strings.Lines(string(out)) {
		for _, pattern := range protoNames {
			if match := pattern.FindStringSubmatch(line); match != nil {
				found[match[len(match)-1]] = strings.TrimSpace(line)
				break
			}
		}
	}
	// buf lets an extension change its number.
	if was := extension.FindStringSubmatch(read(t, old, optionsProto)); !strings.Contains(read(t, tree, optionsProto), was[1]) {
		found[was[2]] = optionsProto + " no longer has " + was[1]
	}
	return found
}
