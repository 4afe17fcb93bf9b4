package main

import (
	"context"
	"strings"
	"unicode/utf8"

	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/auth"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

type callerKey struct{}

var errNoCaller = status.Error(codes.Unauthenticated, `send the header "authorization: Bearer NAME"`)

// authenticate believes the name in "authorization: Bearer NAME", which will do
// only for a demo. A real service checks the token and keeps its subject.
func authenticate(ctx context.Context) (context.Context, error) {
	name, err := auth.AuthFromMD(ctx, "bearer")
	name = strings.TrimSpace(name)
	if err != nil || name == "" || !utf8.ValidString(name) {
		return nil, errNoCaller
	}
	return withCaller(ctx, name), nil
}

func withCaller(ctx context.Context, name string) context.Context {
	return context.WithValue(ctx, callerKey{}, name)
}

// callerName is the guard's scope: each caller has keys of its own.
func callerName(ctx context.Context) (string, error) {
	name, ok := ctx.Value(callerKey{}).(string)
	if !ok {
		return "", errNoCaller
	}
	return name, nil
}
