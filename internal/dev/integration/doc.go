// Package integration runs the docs' code against libraries that the product does
// not depend on. It is a module of its own, so that users never download them.
package integration
