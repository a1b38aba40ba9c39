name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:
  # An advisory can be published while the code stands still.
  schedule:
    - cron: "17 4 * * 1"

permissions:
  contents: read

jobs:
  check:
    if: github.event_name != 'schedule'
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    container:
      # This is Debian 12 with Rust and a C compiler. xtask installs the rest.
      image: rust:1-slim-bookworm
      # cgsteward judges no job where it cannot read every process, and some tests need it to judge.
      options: --privileged --pid=host --cgroupns=host
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: rustup toolchain install
      - run: .ci/run

  version:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
        with:
          # This fetches the tags too.
          fetch-depth: 0
          persist-credentials: false
      - run: .ci/check-tag

  advisories:
    runs-on: ubuntu-24.04
    container: rust:1-bookworm
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: rustup toolchain install
      # The format of the advisories changes now and then, so this takes the newest cargo-deny.
      - run: cargo install --locked --debug cargo-deny
      - run: cargo deny --locked check advisories
