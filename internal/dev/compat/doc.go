// Package compat has only tests. They hold the working tree to two promises.
// Code that builds with the latest release still builds, unless the changelog says
// how to upgrade it. Servers of any release can share a store with today's.
package compat
