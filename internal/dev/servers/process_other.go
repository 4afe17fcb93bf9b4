//go:build !linux

package servers

import "syscall"

// dieWithParent does nothing here: a child outlives a parent that crashes.
func dieWithParent(*syscall.SysProcAttr, syscall.Signal) {}
