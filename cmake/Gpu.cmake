# Decides on the GPU build, sets WITH_GPU and finds NVIDIA's libraries.

# Sets `cuda` if there is an nvcc that suits, and `why_not` if there is a reason.
macro(enable_cuda mode)
  set(given)
  if(CMAKE_CUDA_COMPILER)
    set(given CUDACXX=${CMAKE_CUDA_COMPILER})
  endif()
  execute_process(COMMAND ${CMAKE_COMMAND} -E env ${given}
      sh ${PROJECT_SOURCE_DIR}/cmake/choose_gpu.sh ${mode}
    OUTPUT_VARIABLE cuda ERROR_VARIABLE why_not)
  if(cuda MATCHES "^[0-9]+ ([^ ]+) (.*)\n")
    if(NOT CMAKE_CUDA_ARCHITECTURES)
      set(CMAKE_CUDA_ARCHITECTURES ${CMAKE_MATCH_1})
    endif()
    # nvcc finds its headers beside its real path, not beside a link to it.
    file(REAL_PATH ${CMAKE_MATCH_2} CMAKE_CUDA_COMPILER)
    set(CMAKE_CUDA_STANDARD 17)
    enable_language(CUDA)
  endif()
endmacro()

if(CAFFE_GPU STREQUAL "SIMULATED")
  set(WITH_GPU ON)
  include(${PROJECT_SOURCE_DIR}/tests/simulated_gpu/build.cmake)
  return()
endif()

set(WITH_GPU OFF)
if(CAFFE_GPU STREQUAL "AUTO")
  enable_cuda(AUTO)
  if(why_not)
    message(WARNING ${why_not})
  endif()
elseif(CAFFE_GPU)
  enable_cuda(ON)
  if(NOT cuda)
    message(FATAL_ERROR ${why_not})
  endif()
endif()
if(cuda)
  set(WITH_GPU ON)
endif()
message(STATUS "GPU build: ${WITH_GPU}")
if(NOT WITH_GPU)
  target_compile_definitions(caffe_dependencies INTERFACE CPU_ONLY)
  return()
endif()
find_package(CUDAToolkit REQUIRED)

if(NOT NVIDIA_WHEELS)
  find_package(Python 3.11 QUIET COMPONENTS Interpreter)
  set(NVIDIA_WHEELS ${Python_SITEARCH}/nvidia)
endif()
file(GLOB wheels LIST_DIRECTORIES ON ${NVIDIA_WHEELS}/*)
set(nvidia_include ${PROJECT_BINARY_DIR}/nvidia-include)
file(MAKE_DIRECTORY ${nvidia_include})
target_include_directories(caffe_dependencies SYSTEM INTERFACE ${nvidia_include})

string(CONCAT get_wheels "Install NVIDIA's wheels:\n"
  "  pip install -r packages/cuda${CUDAToolkit_VERSION_MAJOR}.txt\n"
  "Or build for the CPU with CAFFE_GPU=OFF.")

# Wheels hold only versioned library names, such as libcudnn.so.9.
function(use_nvidia_library name header version roots)
  find_path(INCLUDE_${name} ${header} HINTS ${roots} PATH_SUFFIXES include)
  find_library(LIBRARY_${name} NAMES lib${name}.so.${version} ${name}
    HINTS ${roots} PATH_SUFFIXES lib lib64)
  if(NOT INCLUDE_${name} OR NOT LIBRARY_${name})
    message(FATAL_ERROR "The GPU build needs ${name}. ${get_wheels}")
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
set(toolkit_first ${CUDAToolkit_TARGET_DIR} ${wheels})
use_nvidia_library(cublas cublas_v2.h ${CUDAToolkit_VERSION_MAJOR}
  "${toolkit_first}")
use_nvidia_library(curand curand.h 10 "${toolkit_first}")
use_nvidia_library(nccl nccl.h 2 "${toolkit_first}")
# The wheel's version is the one that we chose for the cards.
use_nvidia_library(cudnn cudnn.h 9 "${wheels};${CUDAToolkit_TARGET_DIR}")

file(READ ${nvidia_include}/cudnn_version.h version)
string(REGEX MATCH "CUDNN_MINOR ([0-9]+)" version "${version}")
if(CMAKE_MATCH_1 GREATER 10 AND
    CMAKE_CUDA_ARCHITECTURES MATCHES "(^|;)([56][0-9]|7[02])(-|;|$)")
  set(found ${LIBRARY_cudnn})
  unset(INCLUDE_cudnn CACHE)
  unset(LIBRARY_cudnn CACHE)
  message(FATAL_ERROR "${found} is cuDNN 9.11 or later, which does not run on "
    "the V100, P100, GTX 10xx or older cards. ${get_wheels}")
endif()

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
