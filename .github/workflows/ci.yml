name: CI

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
  check:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    container:
      # .ci/run expects Debian, and root.
      image: rust:1.95-bookworm
      # Docker's defaults block io_uring, and the namespaces in which tests mount small disks.
      options: --privileged --init --ulimit memlock=-1
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
          # The upgrade tests build the first release from the history.
          fetch-depth: 0
      - name: Install Java, Maven and Python
        run: |
          apt-get update --quiet
          apt-get install --quiet --yes --no-install-recommends \
            default-jdk-headless maven python3-venv
      - uses: actions/setup-go@v5
        with:
          go-version-file: tests/interop/drivers/sarama/go.mod
          cache-dependency-path: tests/interop/drivers/sarama/go.sum
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - name: Run every check
        run: |
          # The checkout belongs to the runner's user, and the job runs as root.
          git config --global --add safe.directory "$GITHUB_WORKSPACE"
          .ci/run
