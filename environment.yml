# Compilers and libraries for any Linux, with no root. See docs/building.md.
name: caffe-center-loss
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.11
  - binutils
  - c-compiler
  - cxx-compiler
  - conda-gcc-specs
  # The oldest glibc that a build made here runs on.
  - sysroot_linux-64=2.28
  - make
  - patch
  - git
  - glog
  - gflags
  - libprotobuf
  - libboost-devel
  # One pool of threads serves these two and our own loops.
  - onednn=*=*omp*
  - openblas=*=*openmp*
  - hdf5=*=nompi*
  - lmdb
  - zlib
  - libopencv=4.*=headless*
  # For the tests.
  - gtest
  - graphviz
  - openmpi
