version: v2
modules:
  - path: proto
  - path: internal/testpb
    lint:
      ignore:
        - internal/testpb
  - path: examples/payments/proto
    lint:
      use:
        - STANDARD
      except:
        - SERVICE_SUFFIX
lint:
  use:
    - STANDARD
