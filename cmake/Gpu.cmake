# Decides on the GPU build, sets WITH_GPU and finds NVIDIA's libraries.
find_program(CMAKE_CUDA_COMPILER nvcc HINTS ENV CUDACXX /usr/local/cuda/bin)
execute_process(COMMAND nvidia-smi -L OUTPUT_VARIABLE cards ERROR_QUIET)
set(WITH_GPU ${CAFFE_GPU})
if(CAFFE_GPU STREQUAL "AUTO")
  set(WITH_GPU OFF)
  if(CMAKE_CUDA_COMPILER AND cards MATCHES "GPU 0")
    set(WITH_GPU ON)
  endif()
endif()
message(STATUS "GPU build: ${WITH_GPU}")

macro(enable_cuda)
  # nvcc finds its headers beside its real path, not beside a link to it.
  file(REAL_PATH ${CMAKE_CUDA_COMPILER} CMAKE_CUDA_COMPILER)
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
    if(cards MATCHES "GPU 0")
      set(CMAKE_CUDA_ARCHITECTURES native)
    else()
      set(CMAKE_CUDA_ARCHITECTURES 80)  # With PTX, so newer cards run it too.
    endif()
  endif()
  set(CMAKE_CUDA_STANDARD 17)
  enable_language(CUDA)
endmacro()

if(NOT WITH_GPU)
  target_compile_definitions(caffe_dependencies INTERFACE CPU_ONLY)
  return()
endif()
if(NOT CMAKE_CUDA_COMPILER)
  message(FATAL_ERROR "The GPU build needs nvcc. Put CUDA 12 or 13 on the "
    "PATH, or build for the CPU with CAFFE_GPU=OFF.")
endif()
enable_cuda()
find_package(CUDAToolkit 12 REQUIRED)

if(NOT NVIDIA_WHEELS)
  find_package(Python 3.11 QUIET COMPONENTS Interpreter)
  set(NVIDIA_WHEELS ${Python_SITEARCH}/nvidia)
endif()
file(GLOB wheels LIST_DIRECTORIES ON ${NVIDIA_WHEELS}/*)
set(nvidia_include ${PROJECT_BINARY_DIR}/nvidia-include)
file(MAKE_DIRECTORY ${nvidia_include})
target_include_directories(caffe_dependencies SYSTEM INTERFACE ${nvidia_include})

# Wheels hold only versioned library names, such as libcudnn.so.9.
function(use_nvidia_library name header version)
  set(roots ${CUDAToolkit_TARGET_DIR} ${wheels})
  find_path(INCLUDE_${name} ${header} HINTS ${roots} PATH_SUFFIXES include)
  find_library(LIBRARY_${name} NAMES lib${name}.so.${version} ${name}
    HINTS ${roots} PATH_SUFFIXES lib lib64)
  if(NOT INCLUDE_${name} OR NOT LIBRARY_${name})
    message(FATAL_ERROR "The GPU build needs ${name}, from the CUDA toolkit or "
      "from NVIDIA's wheels:\n  pip install -r "
      "packages/cuda${CUDAToolkit_VERSION_MAJOR}.txt\n"
      "Or build for the CPU with CAFFE_GPU=OFF.")
  endif()
  # Beside them a wheel may keep another CUDA version's runtime headers.
  file(GLOB headers ${INCLUDE_${name}}/${name}*.h)
  foreach(file ${headers})
    get_filename_component(base ${file} NAME)
    file(COPY_FILE ${file} ${nvidia_include}/${base} ONLY_IF_DIFFERENT)
  endforeach()
  target_link_libraries(caffe_dependencies INTERFACE ${LIBRARY_${name}})
  # CMake leaves out folders inside the project, where .venv is.
  get_filename_component(folder ${LIBRARY_${name}} DIRECTORY)
  set(CMAKE_INSTALL_RPATH ${CMAKE_INSTALL_RPATH} ${folder} PARENT_SCOPE)
endfunction()
use_nvidia_library(cublas cublas_v2.h ${CUDAToolkit_VERSION_MAJOR})
use_nvidia_library(curand curand.h 10)
use_nvidia_library(cudnn cudnn.h 9)
use_nvidia_library(nccl nccl.h 2)

# One runtime for the library, the extension module and the tools.
set(CMAKE_CUDA_RUNTIME_LIBRARY Shared)
target_link_libraries(caffe_dependencies INTERFACE CUDA::cudart)
target_compile_definitions(caffe_dependencies INTERFACE USE_CUDNN USE_NCCL)
if(CUDAToolkit_VERSION_MAJOR GREATER_EQUAL 13)
  # Caffe's tests launch kernels that live in libcaffe.
  target_compile_options(caffe_dependencies INTERFACE
    $<$<COMPILE_LANGUAGE:CUDA>:-static-global-template-stub=false>
    $<$<COMPILE_LANGUAGE:CUDA>:-device-entity-has-hidden-visibility=false>)
endif()
