// Package packaging has only tests. They fetch this module from a git
// repository, as a user would, and build what it offers. They also compile
// the manual's code, run its tutorials and follow its links.
package packaging
