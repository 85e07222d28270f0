name: caffe-center-loss
channels:
  - conda-forge
dependencies:
  - python=3.11
  - c-compiler
  - cxx-compiler
  - sysroot_linux-64=2.28
  - make
  - patch
  - git
  - glog
  - gflags
  - libprotobuf
  - libboost-devel
  - openblas=*=*openmp*
  - hdf5=*=nompi*
  - lmdb
  - libopencv=4.*=headless*
  - onednn=*=*omp*
  - gtest
  - graphviz
  - openmpi
