package idemconnect

import (
	"errors"
	"net/http"
	"strings"

	"connectrpc.com/connect"
	"google.golang.org/grpc/metadata"

	"github.com/idempotency/idempotency/internal/wire"
)

// toConnect returns a new error with err's code, message and details.
func toConnect(err error) *connect.Error {
	st := wire.StatusOf(err).Proto()
	e := connect.NewError(connect.Code(st.GetCode()), errors.New(st.GetMessage()))
	for _, detail := range st.GetDetails() {
		d, _ := connect.NewErrorDetail(detail) // an Any is taken as it is
		e.AddDetail(d)
	}
	return e
}

// appendHeader adds h to md, which may be nil, as gRPC spells metadata: with names
// in lower case and binary values decoded. It leaves out what belongs to a protocol,
// and what another guard has said, both of which a client's response has.
func appendHeader(md metadata.MD, h http.Header) metadata.MD {
	for name, values := range h {
		name = strings.ToLower(name)
		if len(values) == 0 || isReserved(name) {
			continue
		}
		if md == nil {
			md = metadata.MD{}
		}
		for _, value := range values {
			if strings.HasSuffix(name, "-bin") {
				if decoded, err := connect.DecodeBinaryHeader(value); err == nil {
					value = string(decoded)
				}
			}
			md[name] = append(md[name], value)
		}
	}
	return md
}

func isReserved(name string) bool {
	switch name {
	case "content-type", "content-length", "content-encoding", "accept-encoding", "date", "host", "te", "trailer", "user-agent",
		wire.ReplayedHeader, wire.FinalTrailer:
		return true
	default:
		return strings.HasPrefix(name, "connect-") || strings.HasPrefix(name, "grpc-") && name != wire.PushbackTrailer
	}
}

// addMetadata undoes appendHeader.
func addMetadata(h http.Header, md metadata.MD) {
	for name, values := range md {
		for _, value := range values {
			if strings.HasSuffix(name, "-bin") {
				value = connect.EncodeBinaryHeader([]byte(value))
			}
			h.Add(name, value)
		}
	}
}
