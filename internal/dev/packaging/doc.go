// Package packaging has only tests. They fetch this module from a git
// repository, as a user would, and build what it offers.
package packaging
