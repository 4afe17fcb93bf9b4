package packaging_test

import (
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/idempotency/idempotency/internal/dev/servers/servertest"
)

var fencedBlock = regexp.MustCompile("(?s)```(go|console)\n(.*?)```")

// followTutorial saves each file that the tutorial gives, and checks each output
// that it shows.
func followTutorial(t *testing.T, env []string) {
	page, err := os.ReadFile("../../../docs/tutorial.md")
	check(t, err)
	user := shell{t, t.TempDir(), append(slices.Clip(env), "REDIS_ADDR="+servertest.Redis(t).Addr)}
	user.run("go", "mod", "init", "shop")
	user.run("go", "get", module+"@"+version)

	runs := 0
	for _, block := range fencedBlock.FindAllStringSubmatch(string(page), -1) {
		kind, text, file := block[1], block[2], "setup.go"
		if strings.Contains(text, "func main()") {
			file = "main.go"
		}
		if kind == "go" {
			check(t, os.WriteFile(filepath.Join(user.dir, file), []byte(text), 0o600))
			continue
		}
		_, output, _ := strings.Cut(text, "\n")
		wantText(t, user.run("go", "run", "-mod=mod", "."), output)
		runs++
	}
	if runs != 3 {
		t.Errorf("the tutorial has %d runs, want 3", runs)
	}
}
