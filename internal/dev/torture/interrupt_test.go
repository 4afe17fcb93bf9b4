package main

import (
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"testing"
	"time"

	"github.com/idempotency/idempotency/internal/dev/servers"
	"github.com/idempotency/idempotency/internal/dev/servers/servertest"
)

func TestInterruptLeavesNothingBehind(t *testing.T) {
	servertest.Binary(t, "redis-server")
	self, err := os.Executable()
	if err != nil {
		t.Fatal(err)
	}
	for name, wholeGroup := range map[string]bool{"Ctrl-C": true, "the command alone": false} {
		t.Run(name, func(t *testing.T) {
			tmp := t.TempDir()
			cmd := exec.Command(self, "-stores", "redis", "-duration", "1m")
			cmd.Env = append(os.Environ(), commandEnv+"=1", "TMPDIR="+tmp)
			cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
			proc, err := servers.Spawn(cmd)
			if err != nil {
				t.Fatal(err)
			}
			defer proc.Kill()
			awaitFirstCall(t, tmp)

			group, target := -proc.Pid(), proc.Pid()
			if wholeGroup {
				target = group
			}
			if err := syscall.Kill(target, syscall.SIGINT); err != nil {
				t.Fatal(err)
			}
			select {
			case <-proc.Exited():
			case <-time.After(patience):
				t.Fatal("the command did not stop")
			}

			if status := cmd.ProcessState.ExitCode(); status != exitFailure {
				t.Errorf("exit status %d, want %d", status, exitFailure)
			}
			if err := syscall.Kill(group, 0); !errors.Is(err, syscall.ESRCH) {
				t.Errorf("a child is still in the command's process group (signalling it gave %v)", err)
			}
			if left, err := os.ReadDir(tmp); err != nil || len(left) > 0 {
				t.Errorf("the temporary directory holds %v (error %v)", left, err)
			}
		})
	}
}

func awaitFirstCall(t *testing.T, tmp string) {
	t.Helper()
	for end := time.Now().Add(patience); time.Now().Before(end); time.Sleep(10 * time.Millisecond) {
		if files, _ := filepath.Glob(filepath.Join(tmp, "idempotency-ledger-*", "*")); len(files) > 0 {
			return
		}
	}
	t.Fatal("no call reached the ledger")
}
