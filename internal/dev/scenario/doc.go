// Package scenario tests the root package through its public API, one topic to
// a file. The tests run on the harness in package rig, mostly on a fake clock.
package scenario
