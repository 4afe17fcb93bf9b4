package packaging_test

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/yuin/goldmark"
	"github.com/yuin/goldmark/ast"
	"github.com/yuin/goldmark/extension"
	"github.com/yuin/goldmark/text"
)

const repository = "../../.."

// page is a Markdown file.
type page struct {
	path    string
	blocks  []block
	links   []string
	anchors []string
}

// block is a block of code, fenced or indented.
type block struct {
	language, code string
	line           int
}

// manual returns every page.
func manual(t *testing.T) []page {
	var pages []page
	for _, pattern := range []string{"*.md", "docs/*.md", "testdata/*.md"} {
		paths, err := filepath.Glob(filepath.Join(repository, pattern))
		check(t, err)
		if len(paths) == 0 {
			t.Fatalf("no page matches %s", pattern)
		}
		for _, path := range paths {
			pages = append(pages, readPage(t, path))
		}
	}
	return pages
}

func readPage(t *testing.T, path string) page {
	path, err := filepath.Abs(path)
	check(t, err)
	source, err := os.ReadFile(path)
	check(t, err)
	return parsePage(t, path, source)
}

// notInAnchor matches what GitHub drops from a heading to make its anchor.
var notInAnchor = regexp.MustCompile(`[^\pL\pN _-]`)

func parsePage(t *testing.T, path string, source []byte) page {
	p := page{path: path}
	addBlock := func(language string, lines *text.Segments) {
		if lines.Len() > 0 {
			line := bytes.Count(source[:lines.At(0).Start], []byte("\n")) + 1
			p.blocks = append(p.blocks, block{language, string(lines.Value(source)), line})
		}
	}
	document := goldmark.New(goldmark.WithExtensions(extension.Table)).Parser().Parse(text.NewReader(source))
	check(t, ast.Walk(document, func(node ast.Node, entering bool) (ast.WalkStatus, error) {
		if !entering {
			return ast.WalkContinue, nil
		}
		switch node := node.(type) {
		case *ast.FencedCodeBlock:
			addBlock(string(node.Language(source)), node.Lines())
		case *ast.CodeBlock:
			addBlock("", node.Lines())
		case *ast.Link:
			p.links = append(p.links, string(node.Destination))
		case *ast.Heading:
			heading := notInAnchor.ReplaceAllString(strings.ToLower(string(node.Lines().Value(source))), "")
			p.anchors = append(p.anchors, strings.ReplaceAll(heading, " ", "-"))
		}
		return ast.WalkContinue, nil
	}))
	return p
}

// brokenLinks describes each relative link of p whose file or heading is missing.
func brokenLinks(t *testing.T, p page) []string {
	var broken []string
	for _, link := range p.links {
		if strings.Contains(link, "://") {
			continue
		}
		file, anchor, hasAnchor := strings.Cut(link, "#")
		target := p
		if file != "" {
			path := filepath.Join(filepath.Dir(p.path), file)
			if _, err := os.Stat(path); err != nil {
				broken = append(broken, fmt.Sprintf("%s: %s: no such file", p.path, link))
				continue
			}
			if hasAnchor {
				target = readPage(t, path)
			}
		}
		if hasAnchor && !slices.Contains(target.anchors, anchor) {
			broken = append(broken, fmt.Sprintf("%s: %s: no such heading", p.path, link))
		}
	}
	return broken
}

func TestLinksResolve(t *testing.T) {
	for _, p := range manual(t) {
		for _, problem := range brokenLinks(t, p) {
			t.Error(problem)
		}
	}
}

func TestBrokenLinksAreFound(t *testing.T) {
	const source = "# A key's `life`\n[a](#a-keys-life) [b](README.md#limits) [c](gone.md) [d](#gone) [e](README.md#gone)"
	path := filepath.Join(repository, "page.md")
	got := brokenLinks(t, parsePage(t, path, []byte(source)))
	want := []string{path + ": gone.md: no such file", path + ": #gone: no such heading", path + ": README.md#gone: no such heading"}
	if !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestReadmeLinksToEveryPage(t *testing.T) {
	readme := readPage(t, filepath.Join(repository, "README.md"))
	for _, p := range manual(t) {
		if filepath.Base(filepath.Dir(p.path)) == "docs" && !slices.Contains(readme.links, "docs/"+filepath.Base(p.path)) {
			t.Errorf("the README has no link to %s", p.path)
		}
	}
}
