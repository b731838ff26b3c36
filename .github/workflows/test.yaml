name: test

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:

permissions:
  contents: read

concurrency:
  group: test-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        targets:
          - lint demo test
          - test-install test-image test-arm64 parity
          - e2e-kind MODES=nftables
          - e2e-kind MODES=ipvs
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # upgrades are tested from the released commit
      - name: Load the kernel modules, so that IPVS needs no emulator
        run: sudo modprobe --all ip_vs dummy
      - run: make --keep-going ${{ matrix.targets }}
      - if: failure()
        uses: actions/upload-artifact@v4
        with:
          name: kind-logs-${{ strategy.job-index }}
          path: build/kind-logs
          if-no-files-found: ignore
