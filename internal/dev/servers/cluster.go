package servers

import (
	"context"
	"fmt"
	"slices"
	"strings"
)

// Slots is the number of hash slots in a [Cluster].
const Slots = 16384

const clusterMasters = 3

// Cluster is a Redis Cluster of three masters, which begins a failover after
// two seconds of silence.
type Cluster struct {
	// Addrs are the addresses of Nodes.
	Addrs []string
	// Nodes starts with the first three masters, each with a third of the
	// slots in order. Their replicas follow.
	Nodes []*Redis

	ids map[*Redis]string
}

// StartCluster returns once every slot is served and each master has that many
// replicas in step. The arguments go to each node, as in [StartRedis].
func StartCluster(replicas int, args ...string) (*Cluster, error) {
	c := &Cluster{ids: map[*Redis]string{}}
	if err := c.start(replicas, args); err != nil {
		c.Close()
		return nil, err
	}
	return c, nil
}

// StartOneNodeCluster returns a node that has every slot. A plain client can use
// it, but no command may name keys of several slots.
func StartOneNodeCluster() (*Redis, error) {
	c := &Cluster{ids: map[*Redis]string{}}
	err := c.addNode(nil)
	if err == nil {
		err = c.Nodes[0].Do("CLUSTER", "ADDSLOTSRANGE", 0, Slots-1).Err()
	}
	if err == nil {
		err = poll("the cluster to form", c.healthy)
	}
	if err != nil {
		c.Close()
		return nil, err
	}
	return c.Nodes[0], nil
}

func (c *Cluster) start(replicas int, args []string) error {
	for range clusterMasters * (1 + replicas) {
		if err := c.addNode(args); err != nil {
			return err
		}
	}
	c.Addrs = addrs(c.Nodes)
	for i, master := range c.Nodes[:clusterMasters] {
		first, last := i*Slots/clusterMasters, (i+1)*Slots/clusterMasters-1
		if err := master.Do("CLUSTER", "ADDSLOTSRANGE", first, last).Err(); err != nil {
			return err
		}
	}
	for i, replica := range c.Nodes[clusterMasters:] {
		// It is refused until the replica has heard of its master.
		follow := func() error { return replica.Do("CLUSTER", "REPLICATE", c.ids[c.Nodes[i%clusterMasters]]).Err() }
		if err := poll("a replica to meet its master", follow); err != nil {
			return err
		}
	}
	for _, master := range c.Nodes[:clusterMasters] {
		if err := master.AwaitReplicas(replicas); err != nil {
			return err
		}
	}
	return poll("the cluster to form", func() error { return c.formed(replicas) })
}

func (c *Cluster) addNode(args []string) error {
	node, err := startRedis(redisServer, "Ready to accept connections", 2, func(r *Redis) error {
		r.args = slices.Concat(r.baseArgs(), []string{
			"--cluster-enabled", "yes", "--cluster-port", r.ports[1].String(),
			"--cluster-node-timeout", "2000", "--cluster-replica-validity-factor", "0",
			"--cluster-allow-replica-migration", "no",
		}, args)
		return nil
	})
	if err != nil {
		return err
	}
	peers := c.Nodes
	c.Nodes = append(c.Nodes, node)
	if c.ids[node], err = node.Do("CLUSTER", "MYID").Text(); err != nil {
		return err
	}
	if err := node.Do("CLUSTER", "SET-CONFIG-EPOCH", len(c.Nodes)).Err(); err != nil {
		return err
	}
	for _, peer := range peers {
		if err := node.Do("CLUSTER", "MEET", host, peer.ports[0].number, peer.ports[1].number).Err(); err != nil {
			return err
		}
	}
	return nil
}

// formed checks that every node knows the replicas: a master votes only for a
// replica that it knows as one.
func (c *Cluster) formed(replicas int) error {
	for _, node := range c.Nodes {
		view, err := node.Do("CLUSTER", "NODES").Text()
		if err != nil {
			return err
		}
		if strings.Count(view, "slave") != clusterMasters*replicas {
			return fmt.Errorf("%s sees\n%s", node.Addr, view)
		}
	}
	return c.healthy()
}

func (c *Cluster) healthy() error {
	for _, node := range running(c.Nodes) {
		info, err := node.Do("CLUSTER", "INFO").Text()
		if err != nil {
			return err
		}
		if !strings.Contains(info, "cluster_state:ok") {
			return fmt.Errorf("%s says that the cluster is down", node.Addr)
		}
	}
	return nil
}

// Owner waits until all running nodes name the same running master for the
// slot, and returns it.
func (c *Cluster) Owner(slot int) (*Redis, error) {
	var owner *Redis
	err := poll(fmt.Sprintf("an owner of slot %d", slot), func() error {
		owner = nil
		for _, node := range running(c.Nodes) {
			named, err := c.ownerSeenBy(node, slot)
			if err != nil {
				return err
			}
			if owner != nil && named != owner {
				return fmt.Errorf("both %s and %s are named", owner.Addr, named.Addr)
			}
			owner = named
		}
		return nil
	})
	return owner, err
}

func (c *Cluster) ownerSeenBy(node *Redis, slot int) (*Redis, error) {
	//nolint:staticcheck // CLUSTER SHARDS lists a failed master beside its successor.
	ranges, err := node.admin.ClusterSlots(context.Background()).Result()
	if err != nil {
		return nil, err
	}
	for _, r := range ranges {
		if r.Start <= slot && slot <= r.End {
			return nodeAt(c.Nodes, r.Nodes[0].Addr)
		}
	}
	return nil, fmt.Errorf("%s knows of none", node.Addr)
}

// MoveSlots gives the slots from first to last, inclusive, and their keys to a
// master. It moves one at a time, so clients meet both ASK and MOVED.
func (c *Cluster) MoveSlots(first, last int, to *Redis) error {
	for slot := first; slot <= last; slot++ {
		from, err := c.ownerSeenBy(to, slot)
		if err == nil && from != to {
			err = c.moveSlot(slot, from, to)
		}
		if err != nil {
			return fmt.Errorf("moving slot %d: %w", slot, err)
		}
	}
	_, err := c.Owner(last)
	return err
}

func (c *Cluster) moveSlot(slot int, from, to *Redis) error {
	if err := to.Do("CLUSTER", "SETSLOT", slot, "IMPORTING", c.ids[from]).Err(); err != nil {
		return err
	}
	if err := from.Do("CLUSTER", "SETSLOT", slot, "MIGRATING", c.ids[to]).Err(); err != nil {
		return err
	}
	for {
		keys, err := from.Do("CLUSTER", "GETKEYSINSLOT", slot, 100).Slice()
		if err != nil {
			return err
		}
		if len(keys) == 0 {
			break
		}
		migrate := []any{"MIGRATE", host, to.ports[0].number, "", 0, patience.Milliseconds(), "KEYS"}
		if err := from.Do(append(migrate, keys...)...).Err(); err != nil {
			return err
		}
	}
	// The new owner must know first, or the two would send clients to each other.
	if err := to.Do("CLUSTER", "SETSLOT", slot, "NODE", c.ids[to]).Err(); err != nil {
		return err
	}
	return from.Do("CLUSTER", "SETSLOT", slot, "NODE", c.ids[to]).Err()
}

// Failover kills the slot's master and returns once a replica serves its slots.
// The old master stays down.
func (c *Cluster) Failover(slot int) error {
	master, err := c.Owner(slot)
	if err != nil {
		return err
	}
	master.Kill()
	return c.AwaitRecovery(slot)
}

// AwaitRecovery returns once a running master serves the slot, and the cluster is up.
func (c *Cluster) AwaitRecovery(slot int) error {
	if _, err := c.Owner(slot); err != nil {
		return err
	}
	return poll("the cluster to recover", c.healthy)
}

// Close kills every node and removes their files.
func (c *Cluster) Close() { closeAll(c.Nodes) }
