name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    # On Debian and as root, .ci/run installs all the system packages that the tests need.
    container:
      image: python:3.11-bookworm
      # The tests of `attach --inject` trace a sibling process, which Docker forbids by default.
      options: --cap-add SYS_PTRACE
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - run: .ci/run

  wheels:
    runs-on: ubuntu-24.04
    container: python:3.11-bookworm
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v4
      - run: apt-get update && apt-get install -y gcc-aarch64-linux-gnu
      - run: make dist WHEELS="x86_64 aarch64"
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: dist/
          if-no-files-found: error
