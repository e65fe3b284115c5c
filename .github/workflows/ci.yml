name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        script: [lint, test, check-packages, check-release]
    steps:
      - uses: actions/checkout@v4
        with:
          # `check-release` builds the examples of earlier releases.
          fetch-depth: 0
      - run: rustup toolchain install 1.95 --component clippy,rustfmt && rustup default 1.95
      - run: scripts/${{ matrix.script }}
