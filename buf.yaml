version: v2
modules:
  - path: proto
  - path: internal/testpb
    lint:
      ignore:
        - internal/testpb
lint:
  use:
    - STANDARD
