#!/bin/sh
# wheel.sh PYTHON_VERSION [CUDA_MAJOR]
# Builds a wheel with conda-forge's compilers, whose output runs on glibc 2.28,
# and puts it in dist/ with the libraries that it needs.
set -eu
cuda=${2:-}
work=$PWD/build/wheel/python$1${cuda:+-cuda$cuda}
env=$work/env
edits="s/python=.*/python=$1/"
# The one GCC that we and every release of CUDA 12 accept.
[ "$cuda" != 12 ] || edits="$edits; s/c-compiler/gcc=12/; s/cxx-compiler/gxx=12/"
sh packages/environment.sh "$env" "$edits"
export CONDA_PREFIX="$env" PATH="$work/venv/bin:$env/bin:$PATH"
export CC=gcc CXX=g++ CUDAHOSTCXX=g++
unset PYTHONPATH

[ -x "$work/venv/bin/pip" ] || "$env/bin/python" -m venv "$work/venv"
pip install --quiet --constraint packages/lock.txt \
  --constraint packages/lock-nvidia.txt -r packages/tools.txt auditwheel patchelf wheel \
  ${cuda:+-r packages/cuda$cuda.txt}

# A card runs the code of an earlier one of its generation. The last is also
# there as PTX, for cards to come.
if [ -n "$cuda" ] && [ -z "${CUDAARCHS:-}" ]; then
  nvcc=$(sh cmake/choose_gpu.sh ON | cut -d' ' -f3-)
  CUDAARCHS=$("$nvcc" --list-gpu-arch | grep -xE 'compute_(60|70|75|80|90|100|120)' |
    tr -cd '0-9\n' | sort -n | paste -sd';' | sed 's/;/-real;/g')
  export CUDAARCHS
fi

rm -rf "$work/plain"
pip wheel --quiet --no-deps --no-build-isolation --wheel-dir "$work/plain" \
  -Cbuild-dir="$work/cmake" .
python packages/bundle.py "$work"/plain/*.whl dist ${cuda:+--cuda $cuda}
