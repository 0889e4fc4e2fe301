name: Newest pylance

on:
  schedule:
    - cron: "17 5 * * 1,4"
  workflow_dispatch:
    inputs:
      pylance:
        description: A version, a wheel's URL, or "newest"
        default: newest

permissions:
  contents: read

jobs:
  try:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
      - uses: prefix-dev/setup-pixi@v0.9.0
        with:
          run-install: false
      - run: pixi run try-pylance "$PYLANCE"
        env:
          PYLANCE: ${{ inputs.pylance || 'newest' }}
