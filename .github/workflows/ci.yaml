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
    name: make ${{ matrix.targets }}
    # The runner's image has Docker, kind, kubectl, Helm, Chromium and npm.
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        targets: [lint test, test-long, test-agents, test-clients test-triton test-gpu DEVICE=cpu, test-kind]
    env:
      TORCH_INDEX_URL: https://download.pytorch.org/whl/cpu
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # the upgrade test builds the last release from history
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: constraints.txt
      - uses: actions/cache@v4
        with:
          path: ~/.cache/huggingface/hub
          key: models-${{ matrix.targets }}-${{ hashFiles('scripts/download_test_models.py') }}
      - if: matrix.targets == 'test-kind'
        run: sudo apt-get update && sudo apt-get install -y prometheus promtool lua5.1
      - run: make ${{ matrix.targets }}
