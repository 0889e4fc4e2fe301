# A tag such as v0.2.0 drafts a release, once CI and the GPU tests have passed on its commit.
name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  checks:
    uses: ./.github/workflows/ci.yml

  gpu:
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - uses: prefix-dev/setup-pixi@v0.9.0
        with:
          run-install: false
      - run: pixi run test-gpu

  draft:
    needs: [checks, gpu]
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v5
      - uses: prefix-dev/setup-pixi@v0.9.0
        with:
          run-install: false
      - name: Check that the tag is the version
        run: test "$GITHUB_REF_NAME" = "v$(cat VERSION)"
      - name: Take the notes from the changelog
        run: |
          awk -v ours="## $(cat VERSION)" '/^## /{ on = $0 == ours; next } on' CHANGELOG.md >notes.md
          test -s notes.md
      - run: pixi run wheels && pixi run package && pixi run site
      - run: tar -czf dist/lance-cuvs-site.tar.gz -C dist site
      # Never dist/deps, which would shadow other projects' packages.
      - run: >-
          gh release create "$GITHUB_REF_NAME" --draft --verify-tag --notes-file notes.md
          dist/wheels/*.whl dist/channel/noarch/*.conda dist/lance-cuvs-site.tar.gz
        env:
          GH_TOKEN: ${{ github.token }}
