# Finds the libraries, as the one target caffe_dependencies.
execute_process(COMMAND sh ${PROJECT_SOURCE_DIR}/packages/conda_prefix.sh
  OUTPUT_VARIABLE conda OUTPUT_STRIP_TRAILING_WHITESPACE)
if(conda)
  list(PREPEND CMAKE_PREFIX_PATH ${conda})
else()
  # Some other conda environment, such as `base`, has a few of the libraries,
  # which do not go with the system's others.
  if(DEFINED ENV{CONDA_PREFIX})
    set(CMAKE_IGNORE_PREFIX_PATH $ENV{CONDA_PREFIX})
    set(CMAKE_IGNORE_PATH $ENV{CONDA_PREFIX}/bin)
  endif()
  # A BLAS with its own thread pool would spin against OpenMP's.
  set(blas ${CMAKE_LIBRARY_ARCHITECTURE}/openblas-openmp)
  list(APPEND CMAKE_INCLUDE_PATH /usr/include/${blas})
  list(APPEND CMAKE_LIBRARY_PATH /usr/lib/${blas})
endif()

function(require what)
  if(NOT (${ARGN}))
    file(READ ${PROJECT_SOURCE_DIR}/packages/remedy.txt remedy)
    message(FATAL_ERROR "The build needs ${what}.\n${remedy}")
  endif()
endfunction()

require("GCC 12 or later, and found ${CMAKE_CXX_COMPILER_VERSION}"
  NOT CMAKE_CXX_COMPILER_ID STREQUAL "GNU" OR
  CMAKE_CXX_COMPILER_VERSION VERSION_GREATER_EQUAL 12)
find_package(OpenMP REQUIRED COMPONENTS CXX)
# Settled here, or HDF5's package file changes it for the second configure, which
# then rebuilds everything.
set(THREADS_PREFER_PTHREAD_FLAG ON)
find_package(Threads REQUIRED)

find_package(glog QUIET CONFIG)
require("glog 0.6 or later" glog_VERSION VERSION_GREATER_EQUAL 0.6)

# Only protobuf's own package file knows which parts of abseil it needs.
set(protobuf_MODULE_COMPATIBLE ON)
find_package(Protobuf QUIET CONFIG)
if(NOT Protobuf_FOUND)
  find_package(Protobuf QUIET MODULE)
endif()
require("protobuf 3.21 or later, with protoc"
  TARGET protobuf::protoc AND Protobuf_VERSION VERSION_GREATER_EQUAL 3.21)

find_package(Boost QUIET CONFIG COMPONENTS thread filesystem)
require("Boost's thread and filesystem libraries" Boost_FOUND)
find_package(HDF5 QUIET COMPONENTS C HL)
require(HDF5 HDF5_FOUND)
find_path(OPENCV_INCLUDE opencv2/imgcodecs.hpp PATH_SUFFIXES opencv4)
require("OpenCV 4" OPENCV_INCLUDE)
find_path(BLAS_INCLUDE cblas.h)
require(OpenBLAS BLAS_INCLUDE)

add_library(caffe_dependencies INTERFACE)
foreach(name gflags lmdb openblas opencv_core opencv_imgcodecs opencv_imgproc)
  find_library(LIBRARY_${name} ${name})
  require(lib${name} LIBRARY_${name})
  target_link_libraries(caffe_dependencies INTERFACE ${LIBRARY_${name}})
endforeach()
unset(CMAKE_IGNORE_PREFIX_PATH)  # Python may well come from there.
unset(CMAKE_IGNORE_PATH)

target_include_directories(caffe_dependencies SYSTEM INTERFACE
  ${BLAS_INCLUDE} ${OPENCV_INCLUDE} ${HDF5_INCLUDE_DIRS})
target_link_libraries(caffe_dependencies INTERFACE OpenMP::OpenMP_CXX glog::glog
  Boost::thread Boost::filesystem protobuf::libprotobuf
  ${HDF5_HL_LIBRARIES} ${HDF5_LIBRARIES})
target_compile_definitions(caffe_dependencies INTERFACE
  USE_HDF5 USE_LMDB USE_OPENCV CAFFE_VERSION=1.0.0
  BOOST_BIND_GLOBAL_PLACEHOLDERS)
