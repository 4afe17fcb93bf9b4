// Package redisstore keeps records in Redis 7.0 or later, or in Valkey:
// standalone, behind Sentinel or a sharding proxy, or as a Cluster.
//
// # When Redis forgets
//
// A stock Redis loses records in a crash, a failover or a flush. The store
// keeps those keys from running again in three steps, which need no option.
//
// Notice. Each master holds a marker, which names its epoch: a stretch of time
// in which it has lost nothing. Every store looks at the marker four times a
// second, and starts a new epoch if it is gone, was written by another Redis
// process, or predates an eviction. Each claim also shares its round trip with
// a witness, a short script that names the epoch. A claim is granted only if
// that is the epoch that the store knew before it sent the claim.
//
// Put back. Each store keeps its recent writes in a write log in memory, and
// writes them again in a new epoch. No store grants a claim until that is over.
// The write log never decides a call.
//
// Vouch. A server that has died puts nothing back. So each granted claim says
// when the last loss was, in [store.Record.VouchedSince], and the guard treats
// an older call as unknown.
package redisstore
