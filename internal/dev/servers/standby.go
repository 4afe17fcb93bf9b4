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
	err := p.launch(1, func() error {
		data := filepath.Join(p.dir, "data")
		p.args = []string{
			"-D", data, "-h", host, "-p", p.ports[0].String(), "-c", "unix_socket_directories=", "-c", "fsync=off",
			"-c", "max_connections=300", // A standby must allow as many as its primary.
			"-c", "wal_retrieve_retry_interval=50ms",
		}
		backup := p.command(filepath.Join(filepath.Dir(p.binary), "pg_basebackup"),
			"-D", data, "-d", Via(primary.URL, upstream), "--write-recovery-conf", "--checkpoint=fast", "--no-sync")
		if out, err := backup.CombinedOutput(); err != nil {
			return fmt.Errorf("pg_basebackup: %w\n%s", err, out)
		}
		return nil
	})
	if err != nil {
		return nil, err
	}
	p.Addr = p.ports[0].addr()
	p.URL = p.urlOf("postgres")
	return p, nil
}
