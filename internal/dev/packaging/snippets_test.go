package packaging_test

import (
	"errors"
	"fmt"
	"go/ast"
	"go/parser"
	"go/token"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/idempotency/idempotency/internal/dev/servers/servertest"
)

// A Go block of the manual is a whole file, or else a fragment: declarations or statements.
// A fragment may use these packages, and what testdata/snippets/given.go declares.
var fragmentImports = []string{
	"bytes", "context", "encoding/json", "errors", "fmt", "io", "log", "log/slog", "net/http", "os", "strconv", "strings", "time",

	module, module + "/gateway", module + "/idemconnect", module + "/idemhttp", module + "/idemotel", module + "/idemtest",
	module + "/store/pgstore", module + "/store/redisstore", module + "/store/tiered",
	module + "/examples/payments/paymentsv1 as pb", module + "/proto/idempotency/v1 as idempotencyv1",

	"connectrpc.com/connect",
	"github.com/google/uuid",
	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/retry",
	"github.com/grpc-ecosystem/grpc-gateway/v2/runtime",
	"github.com/hashicorp/go-retryablehttp as retryablehttp",
	"github.com/labstack/echo/v4 as echo",
	"github.com/nats-io/nats.go/jetstream",
	"github.com/prometheus/client_golang/prometheus/promhttp",
	"go.opentelemetry.io/otel", "go.opentelemetry.io/otel/exporters/prometheus", "go.opentelemetry.io/otel/sdk/metric",
	"google.golang.org/grpc", "google.golang.org/grpc/codes", "google.golang.org/grpc/status",
}

// A block cannot escape the compiler by naming no language, or the wrong one.
var (
	otherLanguages = []string{"console", "json", "mermaid", "promql", "protobuf", "python", "sh", "text", "yaml"}
	looksLikeGo    = regexp.MustCompile(`:=|\bfunc\b|\bidempotency\.[A-Z]`)
)

func TestSnippetsCompile(t *testing.T) {
	servertest.Slow(t, "compiles the manual's code")
	servertest.DependOnTree(t, repository)
	check(t, compileSnippets(t, manual(t)))
}

func TestWrongSnippetsFail(t *testing.T) {
	servertest.Slow(t, "runs the compiler")
	for name, tc := range map[string]struct{ page, want string }{
		"a missing option":   {"text\n\n```go\nopt := idempotency.WithNothing()\n```", "page.md:4: undefined: idempotency.WithNothing"},
		"a wrong argument":   {"```go\nfunc f() {\n\tidempotency.WithTTL(\"1h\")\n}\n```", "page.md:3: cannot use"},
		"a missing import":   {"```go\npackage main\n\nfunc main() { fmt.Println() }\n```", "page.md:4: undefined: fmt"},
		"bad syntax":         {"```go\nidempotency.WithRerun(),\n```", "page.md:2"},
		"a build constraint": {"```go\n//go:build ignore\n\npackage main\n```", "build constraints exclude"},
		"no language":        {"- item\n\n  ~~~\n  f()\n  ~~~", "page.md:4: the block's language"},
		"an indented block":  {"    f()", "page.md:1: the block's language"},
		"another language":   {"```text\nn := 1\n```", "page.md:2: the block looks like Go"},
	} {
		t.Run(name, func(t *testing.T) {
			err := compileSnippets(t, []page{parsePage(t, "/page.md", []byte(tc.page))})
			wantText(t, fmt.Sprint(err), tc.want)
		})
	}
}

// compileSnippets compiles the pages' Go blocks against the working tree. Each whole
// file is a package, and the fragments share one. Errors name the page and the line.
func compileSnippets(t *testing.T, pages []page) error {
	dir := t.TempDir()
	check(t, os.CopyFS(dir, os.DirFS("testdata/snippets")))
	packages := []string{"."}
	for _, p := range pages {
		for _, b := range p.blocks {
			place := fmt.Sprintf("%s:%d", p.path, b.line)
			switch {
			case b.language == "go":
			case !slices.Contains(otherLanguages, b.language):
				return fmt.Errorf("%s: the block's language is %q, and must be go or one of %q", place, b.language, otherLanguages)
			case looksLikeGo.MatchString(b.code):
				return fmt.Errorf("%s: the block looks like Go, but is marked as %s", place, b.language)
			default:
				continue
			}

			name, source := fmt.Sprintf("%s-%d", filepath.Base(p.path), b.line), "//line "+place+"\n"+b.code
			if _, err := parser.ParseFile(token.NewFileSet(), "", source, parser.PackageClauseOnly); err == nil {
				packages = append(packages, "./"+name)
				check(t, os.Mkdir(filepath.Join(dir, name), 0o700))
				name = filepath.Join(name, "main")
			} else {
				source, err = fragmentAsFile(source)
				if err != nil {
					return err
				}
			}
			check(t, os.WriteFile(filepath.Join(dir, name+".go"), []byte(source), 0o600))
		}
	}

	// The workspace lends the snippets the dependencies of both modules.
	root, err := filepath.Abs(repository)
	check(t, err)
	builder := shell{t, dir, append(os.Environ(), "GOWORK="+filepath.Join(dir, "go.work"), "GOFLAGS=")}
	builder.run("go", "mod", "init", "snippets")
	builder.run("go", "work", "init", ".", root, filepath.Join(root, "internal/dev/integration"))

	// Unlike go build, this does not link the programs.
	cmd := exec.CommandContext(t.Context(), "go", append([]string{"list", "-export"}, packages...)...)
	cmd.Dir, cmd.Env = builder.dir, builder.env
	if out, err := cmd.CombinedOutput(); err != nil {
		return errors.Join(err, errors.New(string(out)))
	}
	return nil
}

// fragmentAsFile gives a fragment its imports. Statements go in a function,
// which then uses each variable that they declare.
func fragmentAsFile(fragment string) (string, error) {
	const header = "package snippets\n"
	file, err := parser.ParseFile(token.NewFileSet(), "", header+fragment, 0)
	if err != nil {
		file, err = parser.ParseFile(token.NewFileSet(), "", header+"func _() {\n"+fragment+"}", 0)
		if err != nil {
			return "", err
		}
		for _, statement := range file.Decls[0].(*ast.FuncDecl).Body.List {
			if assignment, ok := statement.(*ast.AssignStmt); ok && assignment.Tok == token.DEFINE {
				for _, variable := range assignment.Lhs {
					if name := variable.(*ast.Ident).Name; name != "_" {
						fragment += "_ = " + name + "\n"
					}
				}
			}
		}
		fragment = "func _() {\n" + fragment + "}"
	}

	qualifiers := map[string]bool{}
	for node := range ast.Preorder(file) {
		if selector, ok := node.(*ast.SelectorExpr); ok {
			if name, ok := selector.X.(*ast.Ident); ok {
				qualifiers[name.Name] = true
			}
		}
	}
	imports := ""
	for _, entry := range fragmentImports {
		importPath, name, renamed := strings.Cut(entry, " as ")
		if !renamed {
			name = path.Base(importPath)
		}
		if qualifiers[name] {
			imports += fmt.Sprintf("import %s %q\n", name, importPath)
		}
	}
	return header + imports + fragment, nil
}
