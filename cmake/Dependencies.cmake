# Finds the system libraries, as the one target caffe_dependencies.
find_package(OpenMP REQUIRED COMPONENTS CXX)
find_package(Boost QUIET CONFIG COMPONENTS thread filesystem)
find_package(Protobuf QUIET)
find_package(HDF5 QUIET COMPONENTS C HL)
find_path(OPENCV_INCLUDE opencv2/imgcodecs.hpp PATH_SUFFIXES opencv4)
# A BLAS with its own thread pool would spin against OpenMP's.
find_path(BLAS_INCLUDE cblas.h
  HINTS /usr/include/${CMAKE_LIBRARY_ARCHITECTURE}/openblas-openmp)
find_library(LIBRARY_openblas openblas
  HINTS /usr/lib/${CMAKE_LIBRARY_ARCHITECTURE}/openblas-openmp)

add_library(caffe_dependencies INTERFACE)
set(needed Boost_FOUND Protobuf_FOUND Protobuf_PROTOC_EXECUTABLE HDF5_FOUND
  OPENCV_INCLUDE BLAS_INCLUDE)
foreach(name glog gflags lmdb openblas opencv_core opencv_imgcodecs
    opencv_imgproc)
  find_library(LIBRARY_${name} ${name})
  list(APPEND needed LIBRARY_${name})
  target_link_libraries(caffe_dependencies INTERFACE ${LIBRARY_${name}})
endforeach()
foreach(variable ${needed})
  if(NOT ${variable})
    file(STRINGS ${PROJECT_SOURCE_DIR}/packages/build.txt packages)
    list(JOIN packages " " packages)
    message(FATAL_ERROR "A library is missing (${variable}). On Debian, run\n"
      "  sudo apt-get install --no-install-recommends ${packages}")
  endif()
endforeach()

target_include_directories(caffe_dependencies SYSTEM INTERFACE
  ${BLAS_INCLUDE} ${OPENCV_INCLUDE} ${HDF5_INCLUDE_DIRS})
target_link_libraries(caffe_dependencies INTERFACE OpenMP::OpenMP_CXX
  Boost::thread Boost::filesystem protobuf::libprotobuf
  ${HDF5_HL_LIBRARIES} ${HDF5_LIBRARIES})
target_compile_definitions(caffe_dependencies INTERFACE
  USE_HDF5 USE_LMDB ALLOW_LMDB_NOLOCK USE_OPENCV CAFFE_VERSION=1.0.0
  BOOST_BIND_GLOBAL_PLACEHOLDERS)
