package servers

import (
	"errors"
	"fmt"
	"strings"
)

// MasterName is the name under which a [Sentinel] knows its master.
const MasterName = "primary"

const sentinelCount = 3

// Sentinel is a master and its replicas, watched by three sentinels that begin
// a failover after one second of silence.
type Sentinel struct {
	// Addrs are the sentinels' addresses.
	Addrs []string
	// Nodes are the data servers, starting with the first master.
	Nodes []*Redis

	sentinels []*Redis
}

// StartSentinel returns once the replicas are in step and a failover is
// possible. The arguments go to each data server, as in [StartRedis].
func StartSentinel(replicas int, args ...string) (*Sentinel, error) {
	s := &Sentinel{}
	if err := s.start(replicas, args); err != nil {
		s.Close()
		return nil, err
	}
	return s, nil
}

func (s *Sentinel) start(replicas int, args []string) error {
	for range 1 + replicas {
		node, err := StartRedis(args...)
		if err != nil {
			return err
		}
		s.Nodes = append(s.Nodes, node)
	}
	master := s.Nodes[0]
	for _, replica := range s.Nodes[1:] {
		if err := replica.Do("REPLICAOF", host, master.ports[0].number).Err(); err != nil {
			return err
		}
	}
	// Sentinels look for replicas at once, and after that only every ten seconds.
	if err := master.AwaitReplicas(replicas); err != nil {
		return err
	}
	for range sentinelCount {
		sentinel, err := startWatcher(master)
		if err != nil {
			return err
		}
		s.sentinels = append(s.sentinels, sentinel)
	}
	s.Addrs = addrs(s.sentinels)
	return poll("the sentinels to meet", func() error { return s.acquainted(replicas) })
}

func startWatcher(master *Redis) (*Redis, error) {
	return startRedis(redisServer, "+monitor master", 1, func(r *Redis) error {
		config, err := r.writeConfig("sentinel.conf", []string{
			"bind " + host,
			"port " + r.ports[0].String(),
			fmt.Sprintf("sentinel monitor %s %s %s %d", MasterName, host, master.ports[0], sentinelCount/2+1),
			"sentinel down-after-milliseconds " + MasterName + " 1000",
			"sentinel failover-timeout " + MasterName + " 4000",
		})
		r.args = []string{config, "--sentinel"}
		return err
	})
}

func (s *Sentinel) acquainted(replicas int) error {
	want := fmt.Sprintf("slaves=%d,sentinels=%d", replicas, sentinelCount)
	for _, sentinel := range s.sentinels {
		view, err := sentinel.Info("master0")
		if err != nil {
			return err
		}
		if !strings.HasSuffix(view, want) {
			return fmt.Errorf("%s sees %s", sentinel.Addr, view)
		}
	}
	return nil
}

// Master waits until all the sentinels name the same running node, and returns it.
func (s *Sentinel) Master() (*Redis, error) {
	var master *Redis
	err := poll("a master", func() error {
		master = nil
		for _, sentinel := range s.sentinels {
			hostPort, err := sentinel.Do("SENTINEL", "GET-MASTER-ADDR-BY-NAME", MasterName).StringSlice()
			if err != nil {
				return err
			}
			named, err := nodeAt(s.Nodes, strings.Join(hostPort, ":"))
			if err != nil {
				return err
			}
			if master != nil && named != master {
				return errors.New("the sentinels disagree")
			}
			master = named
		}
		return nil
	})
	return master, err
}

// Failover kills the master and returns once a replica has taken its place. The
// old master stays down.
func (s *Sentinel) Failover() error {
	master, err := s.Master()
	if err != nil {
		return err
	}
	master.Kill()
	_, err = s.Master()
	return err
}

// Close kills every server and removes their files.
func (s *Sentinel) Close() {
	closeAll(s.sentinels)
	closeAll(s.Nodes)
}
