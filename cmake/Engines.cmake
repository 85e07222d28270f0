# Adds the fast engines for Caffe's stock layers to libcaffe.
find_path(DNNL_INCLUDE dnnl.hpp)
find_library(LIBRARY_dnnl dnnl)
require(oneDNN DNNL_INCLUDE AND LIBRARY_dnnl)
target_include_directories(caffe SYSTEM PRIVATE ${DNNL_INCLUDE})
target_link_libraries(caffe PRIVATE ${LIBRARY_dnnl})

file(GLOB plan CONFIGURE_DEPENDS src/caffe/engine/*.cpp src/caffe/engine/ops/*.cpp)
file(GLOB_RECURSE kernels CONFIGURE_DEPENDS src/caffe/engine/cpu/*.cpp)
target_sources(caffe PRIVATE ${plan} ${kernels})
batch_sources(engines 32 ${plan})
# A comparison that may trap keeps a loop from being vectorized without AVX-512.
set_property(SOURCE ${kernels} APPEND PROPERTY COMPILE_OPTIONS
  -fno-trapping-math -fno-math-errno -Wall -Wno-sign-compare)

if(WITH_GPU)
  file(GLOB gpu CONFIGURE_DEPENDS src/caffe/engine/gpu/*.c[pu]*)
  target_sources(caffe PRIVATE ${gpu})
endif()
