name: CI

# Not on pull requests: some cells may run on the project's own machines.
on:
  push:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version-file: .python-version
      - run: make test

  plan:
    runs-on: ubuntu-latest
    outputs:
      jobs: ${{ steps.list.outputs.jobs }}
    steps:
      - uses: actions/checkout@v7
      - id: list
        run: |
          jobs=$(python3 ci/cell.py --runners "$RUNNERS")
          echo "jobs=$jobs" >> "$GITHUB_OUTPUT"
        env:
          RUNNERS: ${{ vars.SELF_HOSTED_RUNNERS }}

  cell:
    name: ${{ matrix.cell }} ${{ matrix.shard }}
    needs: plan
    strategy:
      fail-fast: false
      matrix:
        include: ${{ fromJSON(needs.plan.outputs.jobs) }}
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: ${{ matrix.python }}
      - uses: mamba-org/setup-micromamba@v3
        if: ${{ matrix.conda }}
      - run: python ci/cell.py "$CELL" --shard "$SHARD"
        env:
          CELL: ${{ matrix.cell }}
          SHARD: ${{ matrix.shard }}
      - uses: actions/upload-artifact@v7
        if: ${{ !cancelled() }}
        with:
          name: cell-${{ matrix.cell }}-${{ matrix.shard }}
          path: build/reports

  report:
    needs: cell
    if: ${{ !cancelled() }}
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version-file: .python-version
      - run: pip install . -c ci/constraints.txt
      - uses: actions/download-artifact@v8
        with:
          pattern: cell-*
          path: cells
          merge-multiple: true
      - run: opharness report cells/* --out report >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v7
        if: ${{ !cancelled() }}
        with:
          name: report
          path: report
