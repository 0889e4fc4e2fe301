name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:

permissions:
  contents: read

jobs:
  checks:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - name: Make room for the CUDA libraries
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /opt/ghc
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0  # pip cannot install from the git URL of a shallow clone
      - uses: prefix-dev/setup-pixi@v0.9.0
        with:
          run-install: false
      - run: .ci/run
