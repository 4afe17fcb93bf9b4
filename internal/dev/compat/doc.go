// Package compat has only tests. They hold the working tree to two promises
// made to the users of the release: their code still builds, unless the
// changelog says how to upgrade it, and their servers can share a store with
// today's.
package compat
