package servers

import (
	"fmt"
	"path/filepath"
)

// StartStandby copies primary, and returns once the copy serves reads. The standby
// replicates from upstream: primary's address, or that of a [Proxy] to it.
// "SELECT pg_promote()" makes it a primary.
func StartStandby(primary *Postgres, upstream string) (*Postgres, error) {
	p := &Postgres{daemon: daemon{
		binary: primary.binary, ready: "ready to accept read-only connections", fatal: primary.fatal, user: primary.user,
	}}
	return p.start([]string{"fsync=off", "wal_retrieve_retry_interval=50ms"}, func(data string) error {
		backup := p.command(filepath.Join(filepath.Dir(p.binary), "pg_basebackup"),
			"-D", data, "-d", Via(primary.URL, upstream), "--write-recovery-conf", "--checkpoint=fast", "--no-sync")
		if out, err := backup.CombinedOutput(); err != nil {
			return fmt.Errorf("pg_basebackup: %w\n%s", err, out)
		}
		return nil
	})
}
