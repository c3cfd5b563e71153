#!/usr/bin/env bash
# On a CUDA machine: the conformance suite, then the benchmarks. Arguments go to run.py.
set -euo pipefail
cd "$(dirname "$0")/.."
python -m pytest tests/conformance --device cuda
python benchmarks/run.py --device cuda --quick "$@"
