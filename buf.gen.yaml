version: v2
plugins:
  - local: [go, run, google.golang.org/protobuf/cmd/protoc-gen-go]
    out: .
    opt: module=github.com/idempotency/idempotency
  - local: [go, run, google.golang.org/grpc/cmd/protoc-gen-go-grpc@v1.6.2]
    out: .
    opt: module=github.com/idempotency/idempotency
  - local: [go, run, github.com/grpc-ecosystem/grpc-gateway/v2/protoc-gen-grpc-gateway@v2.34.0]
    out: .
    # It fails on any run that lacks a method named in http.yaml.
    strategy: all
    opt:
      - module=github.com/idempotency/idempotency
      - grpc_api_configuration=examples/payments/proto/http.yaml
