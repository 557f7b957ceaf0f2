# A GitHub Actions workflow for an engine's own repository. It fails a pull request that makes the engine worse.
# Replace `make` and `serve` with what builds and starts yours.
name: engine gate
on: pull_request
jobs:
  gate:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
        with: { path: old, ref: "${{ github.event.pull_request.base.sha }}" }
      - uses: actions/checkout@v4
        with: { path: new, submodules: true } # enginecompare is a submodule
      - run: python3 -m venv ec && ec/bin/pip install new/enginecompare && echo "$PWD/ec/bin" >> "$GITHUB_PATH"
      - run: make -C old && make -C new
      - run: ec init study --arm "old=command:$PWD/old/serve --port {port}" --arm "new=command:$PWD/new/serve --port {port}"
      - run: ec run --protocol study --run results/ci
      - run: ec gate --run results/ci --skip-inconclusive --junit gate.xml --markdown "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: comparison
          path: |
            results/ci
            gate.xml
