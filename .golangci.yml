version: "2"
run:
  timeout: 15m
  build-tags: [clients, clusters, core, kubeedge, node, packaging, release]
linters:
  default: standard
  enable:
    - bodyclose
    - copyloopvar
    - errorlint
    - forcetypeassert
    - gocritic
    - gosec
    - misspell
    - nilerr
    - nolintlint
    - revive
    - unconvert
    - usestdlibvars
  settings:
    nolintlint:
      require-explanation: true
      require-specific: true
    gosec:
      excludes:
        - G112 # serve.HTTP sets every server's timeouts
        - G304 # files are named by the operator's own flags
  exclusions:
    presets:
      - std-error-handling
    rules:
      # Tests run programs that they built, trust their own servers, and want seeded randomness.
      - path: (^test/|_test\.go$)
        linters: [gosec]
formatters:
  enable:
    - gofmt
issues:
  max-issues-per-linter: 0
  max-same-issues: 0
