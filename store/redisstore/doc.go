// Package redisstore keeps records in Redis 7.0 or later, or in Valkey:
// standalone, behind Sentinel or a sharding proxy, or as a Cluster.
//
// # When Redis forgets
//
// A stock Redis loses records in a crash, a failover or a flush. The store
// keeps those keys from running again in three steps, which need no option.
//
// Notice. Each master holds a marker, which names its epoch: a stretch of time
// in which it has lost nothing. Every store sends the marker a heartbeat four times
// a second, and a new epoch begins if Redis has gone backwards. Each claim shares its
// round trip with an epoch check, and counts only if that passes.
//
// Put back. Each store keeps its recent writes in memory, and writes them again in
// a new epoch. No store grants a claim until each store on the marker's roster has
// done so, or has been silent for 10 s. That memory never decides a call.
//
// Vouch. A server that has died puts nothing back. So each granted claim says
// when the last loss was, in [store.Record.VouchedSince], and the guard treats
// an older call as unknown.
//
// The file docs/redis-protocol.md in the repository has the protocol in full.
package redisstore
