# A GitHub Actions workflow: fails a pull request that makes the candidate arm of study/ worse than its baseline.
name: engine gate
on: pull_request
jobs:
  gate:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
        with: { submodules: true } # enginecompare is a submodule
      - uses: actions/cache@v4
        with:
          key: ec-${{ hashFiles('study/FROZEN.json') }}
          path: |
            ~/.cache/enginecompare
            ~/.cache/huggingface
      - run: enginecompare/tools/install && echo "$PWD/enginecompare/.venv/bin" >> "$GITHUB_PATH"
      - run: ec run --protocol study --run results/ci --discard-rows
      - run: ec gate --run results/ci --measures q --junit gate.xml --markdown "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: comparison
          path: |
            results/ci
            gate.xml
