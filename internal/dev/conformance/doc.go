// Package conformance has only tests. They run one suite against every way of
// calling a guard, through real servers, so that all behave alike.
package conformance
