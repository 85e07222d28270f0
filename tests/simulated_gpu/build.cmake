# CAFFE_GPU=SIMULATED: the GPU build's own sources, compiled as plain C++ against
# a simulated card in place of NVIDIA's libraries. It is for tests only.
require("GCC, for the simulated card" CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
set(CMAKE_CXX_FLAGS_RELEASE "-O1 -DNDEBUG")  # Compiling takes longer than running.

set(stand_ins ${PROJECT_BINARY_DIR}/simulated)
foreach(header cuda.h driver_types.h thrust/device_vector.h thrust/functional.h
    thrust/reduce.h)
  file(CONFIGURE OUTPUT ${stand_ins}/include/${header}
    CONTENT "#include <cuda_runtime.h>\n")
endforeach()

file(GLOB sources CONFIGURE_DEPENDS ${CMAKE_CURRENT_LIST_DIR}/card/*.cpp)
add_library(simulated_gpu SHARED ${sources})
target_include_directories(simulated_gpu PUBLIC ${CMAKE_CURRENT_LIST_DIR}/include
  ${stand_ins}/include PRIVATE ${BLAS_INCLUDE})
target_link_libraries(simulated_gpu PRIVATE ${LIBRARY_openblas})
target_compile_options(simulated_gpu PRIVATE -O2 -fno-semantic-interposition)
set_target_properties(simulated_gpu PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
install(TARGETS simulated_gpu DESTINATION caffe)
list(APPEND CMAKE_INSTALL_RPATH $ORIGIN $ORIGIN/..)

target_link_libraries(caffe_dependencies INTERFACE simulated_gpu)
target_compile_definitions(caffe_dependencies INTERFACE USE_CUDNN USE_NCCL SIMULATED_GPU)

# Sets `source` to a copy in which each kernel<<<grid, block>>> is a call.
function(rewrite_launches)
  file(READ ${source} text)
  string(REGEX REPLACE
    "([A-Za-z0-9_#]+(<[^<>;()]*>)?)([ \n]|//[^\n]*\n)*<<<([^;>]*)>>>"
    "::simulated::Chevrons([](auto... arguments) { \\1(arguments...); }, \\4)"
    text "${text}")
  file(RELATIVE_PATH name ${CAFFE_ROOT} ${source})
  set(source ${stand_ins}/${name})
  file(WRITE ${source}.new "#include <cuda_runtime.h>\n${text}")
  file(COPY_FILE ${source}.new ${source} ONLY_IF_DIFFERENT)
  set(source ${source} PARENT_SCOPE)
endfunction()

set(source ${CAFFE_ROOT}/include/caffe/util/math_functions.hpp)
rewrite_launches()

function(compile_cuda_as_cpp target)
  if(NOT TARGET ${target})
    return()
  endif()
  get_target_property(sources ${target} SOURCES)
  set(compiled)
  foreach(source ${sources})
    if(source MATCHES "\\.cu$")
      get_source_file_property(batch ${source} UNITY_GROUP)
      cmake_path(IS_PREFIX CAFFE_ROOT ${source} theirs)
      if(theirs)
        rewrite_launches()
      elseif(source MATCHES "/src/kernels/")
        # For card/traffic.cpp.
        set_property(SOURCE ${source} APPEND PROPERTY COMPILE_OPTIONS
          -fsanitize=thread --param=tsan-instrument-func-entry-exit=0
          -Wno-unknown-pragmas -Wno-sign-compare)
      endif()
      if(source MATCHES "/im2col\\.cu$")  # One of Caffe's tests links to its kernels.
        set_property(SOURCE ${source} PROPERTY COMPILE_OPTIONS -fno-inline)
      endif()
      set_property(SOURCE ${source} PROPERTY LANGUAGE CXX)
      if(batch)
        set_property(SOURCE ${source} PROPERTY UNITY_GROUP ${batch}_cu)
      endif()
    endif()
    list(APPEND compiled ${source})
  endforeach()
  set_property(TARGET ${target} PROPERTY SOURCES ${compiled})
endfunction()
cmake_language(DEFER CALL compile_cuda_as_cpp caffe)
cmake_language(DEFER CALL compile_cuda_as_cpp caffe_tests)
