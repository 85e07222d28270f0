#!/bin/sh
# Prints the active conda environment's folder if it is one like
# environment.yml's. Many people always have some other one active.
if [ -f "${CONDA_PREFIX:-/none}/include/dnnl.hpp" ] &&
    [ -d "$CONDA_PREFIX/include/glog" ]; then
  echo "$CONDA_PREFIX"
fi
