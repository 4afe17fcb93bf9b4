version: v2
modules:
  - path: proto
  - path: internal/dev/testpb
    lint:
      ignore:
        - internal/dev/testpb
  - path: examples/payments/proto
    lint:
      use:
        - STANDARD
      except:
        - SERVICE_SUFFIX
lint:
  use:
    - STANDARD
