name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheels:
    strategy:
      fail-fast: false
      matrix:
        # A wheel needs the C library of the Linux that built it, or a later one, so those are built in an old one.
        include:
          - { os: ubuntu-24.04, image: manylinux_2_28_x86_64 }
          - { os: ubuntu-24.04-arm, image: manylinux_2_28_aarch64 }
          - { os: macos-15 }
          - { os: windows-2025 }
    runs-on: ${{ matrix.os }}
    defaults:
      run:
        shell: bash
    env:
      MACOSX_DEPLOYMENT_TARGET: "13.3"
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.10"
      - if: runner.os == 'Linux'
        run: |
          docker run --rm --volume "$PWD:/project" --workdir /project quay.io/pypa/${{ matrix.image }} bash -ec '
            export PATH=/opt/python/cp312-cp312/bin:$PATH
            python -m pip install --upgrade pip && python -m pip install --group dist && python scripts/dist.py'
      - if: runner.os != 'Linux'
        run: python -m pip install --upgrade pip && python -m pip install --group dist
      - if: runner.os == 'macOS'
        run: python scripts/dist.py
      # MSVC compiles llama.cpp, and Clang our kernels, which use vector types that MSVC lacks.
      - if: runner.os == 'Windows'
        run: python scripts/dist.py -Ccmake.args=-GNinja -Ccmake.define.CMAKE_CXX_COMPILER=clang++
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - name: Answer on our kernels, under another Python
        run: |
          python -m pip install --only-binary :all: --find-links dist echodraft
          echodraft generate -m HuggingFaceTB/SmolLM2-135M-Instruct -ngl 0 -n 16 --json "Count to five." | tee answer.json
          grep -q '"kernels": *"echodraft' answer.json
      - uses: actions/upload-artifact@v4
        with:
          name: wheels-${{ matrix.os }}
          path: dist/*.whl

  release:
    if: github.ref_type == 'tag'
    needs: wheels
    runs-on: ubuntu-latest
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          path: dist
          merge-multiple: true
      - run: gh release create "$GITHUB_REF_NAME" dist/*.whl --draft --repo "$GITHUB_REPOSITORY"
        env:
          GH_TOKEN: ${{ github.token }}
