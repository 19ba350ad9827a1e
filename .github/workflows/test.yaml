name: test

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:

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
    - uses: actions/checkout@v5
      with: {persist-credentials: false}
    - run: sudo apt-get update && sudo apt-get install -y gcc-aarch64-linux-gnu
    # The sandbox's real nodes need root. .ci/run is `make test`, with skipped cluster tests as failures.
    - run: sudo .ci/run
    - run: sudo GPUSLICE_REQUIRE_CLUSTER=1 make test-long

  kind:
    runs-on: ubuntu-24.04
    timeout-minutes: 40
    strategy:
      fail-fast: false
      matrix:
        kubernetes: [1.34.3, 1.35.0, 1.36.1, 1.37.0]
    steps:
    - uses: actions/checkout@v5
      with: {persist-credentials: false}
    - run: make e2e-kind KUBERNETES=${{ matrix.kubernetes }}
    - if: failure()
      uses: actions/upload-artifact@v4
      with:
        name: kind-logs-${{ matrix.kubernetes }}
        path: build/kind/logs
