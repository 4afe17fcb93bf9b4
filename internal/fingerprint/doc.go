// Package fingerprint hashes what a protobuf message means.
//
// The hash is taken over the wire format, put in a canonical order. A field
// looks the same on the wire whether or not this build knows it, so two builds
// in a rolling deploy agree, with the exceptions below. Where they disagree, a
// retry is refused as a different request. Any change to the digests needs a new
// fingerprint version in the record format.
//
// # Fields that one build lacks
//
// A build cannot look inside a field whose type it lacks. So two builds may disagree
// if that field holds a map or an Any, is in an unusual encoding, or holds a oneof
// while the nested message around it does too.
//
// # Zeros that a client writes out
//
// Some clients, such as Node's, send 08 07 10 00 where Go sends 08 07. A build that has
// field 2 drops that zero while parsing, and a build that lacks it keeps it. So
// [Sum.Matches] also tries the encodings that another build may have seen. To the build
// that gets the retry, a zero or empty value:
//
//   - does not count in a plain number, string or bytes field, or a packed list with no items;
//   - counts in an optional or oneof field, a message, or an item of a list;
//   - does not count in a field that the build lacks, if it is sent once and the first
//     request had no such field;
//   - counts in such a field if it is sent several times.
//
// This holds at any depth at which the build has the message's type. The search tries up to
// 1,024 encodings, and as few as 16 for a large request. It treats the items of a list alike,
// so it misses a zero that is written out in one item and left out in another.
package fingerprint
