name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v4
      - name: Load the kernel modules, so that IPVS needs no emulator
        run: sudo modprobe --all ip_vs dummy
      - run: make lint test

  kind:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        mode: [nftables, ipvs]
    steps:
      - uses: actions/checkout@v4
      - name: Load the kernel modules, which kind's nodes share
        run: sudo modprobe --all ip_vs dummy
      - run: make e2e-kind MODES=${{ matrix.mode }}
      - if: failure()
        uses: actions/upload-artifact@v4
        with:
          name: kind-logs-${{ matrix.mode }}
          path: build/kind-logs
