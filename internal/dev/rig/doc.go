// Package rig is the harness of the root package's tests and of package scenario.
//
// A test makes a [Service] with [Simulate] or [OnRedis], starts replicas of it,
// scripts what its handler does, and checks each [Result] and the number of runs.
//
// The root package's tests import rig, so it may not import pgx, Connect,
// grpc-gateway or OpenTelemetry, even indirectly.
package rig
