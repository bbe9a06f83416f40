#!/usr/bin/env bash
# Gradescope runs this once, in /autograder/source, to build the image.
set -euo pipefail
cd "$(dirname "$0")"

if ! python3 -c 'import ensurepip, sys; sys.exit(sys.version_info < (3, 11))'; then
    # The image's own Python is too old, or cannot make an environment.
    apt-get update
    apt-get install --yes python3-venv
    python3 -m venv .bootstrap
    .bootstrap/bin/pip install uv
    .bootstrap/bin/uv venv --seed --python 3.12 .venv
else
    python3 -m venv .venv
fi

# The default torch brings several GB of CUDA libraries.
export PIP_EXTRA_INDEX_URL="${PIP_EXTRA_INDEX_URL-https://download.pytorch.org/whl/cpu}"
.venv/bin/pip install --no-cache-dir --constraint constraints.txt --editable ".[course]"
