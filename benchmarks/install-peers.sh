#!/bin/sh
# Usage: benchmarks/install-peers.sh [DIRECTORY]
# Installs the libraries that the benchmarks compare with, in an environment of their own
# (.venv-peers by default). PYTHON names the interpreter to build it from.
set -eu
environment=${1:-"$(dirname "$0")/../.venv-peers"}

"${PYTHON:-python3}" -m venv "$environment"
"$environment/bin/python" -m pip install --quiet --no-compile \
    numpy==2.4.6 ucxx-cu12==0.52.0 mooncake-transfer-engine-non-cuda==0.3.13.post1 \
    mpich==5.0.2 mpi4py==4.1.2
# NIXL's declared dependencies would bring in a CUDA build of torch.
"$environment/bin/python" -m pip install --quiet --no-compile --no-deps nixl-cu12==1.5.1 nixl==1.5.1
# Only its argument checks are compared, and those need none of its dependencies.
"$environment/bin/python" -m pip install --quiet --no-compile --no-deps openyuanrong-datasystem==0.8.1
