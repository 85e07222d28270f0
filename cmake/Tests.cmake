# Targets that are built only when asked for: our C++ tests, Caffe's own, and
# the benchmarks.
find_package(GTest REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS tests/cpp/*.cpp)
add_executable(unit_tests EXCLUDE_FROM_ALL ${sources})
target_link_libraries(unit_tests PRIVATE caffe GTest::gtest)
target_compile_options(unit_tests PRIVATE -O0)
add_test(NAME unit_tests COMMAND unit_tests)

if(WITH_GPU)
  file(GLOB sources CONFIGURE_DEPENDS tests/gpu/*.cpp)
  target_sources(unit_tests PRIVATE ${sources})
endif()
if(TARGET simulated_gpu)
  target_sources(unit_tests PRIVATE tests/simulated_gpu/test_rules.cpp)
endif()

# Caffe's tests are written for the GoogleTest that Caffe carries.
file(GLOB sources ${CAFFE_ROOT}/src/caffe/test/*.cpp)
if(WITH_GPU)
  list(APPEND sources ${CAFFE_ROOT}/src/caffe/test/test_im2col_kernel.cu)
endif()
add_executable(caffe_tests EXCLUDE_FROM_ALL ${sources}
  ${CAFFE_ROOT}/src/gtest/gtest-all.cpp)
target_include_directories(caffe_tests PRIVATE ${CAFFE_ROOT}/src)
target_link_libraries(caffe_tests PRIVATE caffe)
target_compile_options(caffe_tests PRIVATE -O0 -w)
set_target_properties(caffe_tests PROPERTIES UNITY_BUILD ON
  UNITY_BUILD_BATCH_SIZE 20)
set_source_files_properties(${CAFFE_ROOT}/src/gtest/gtest-all.cpp PROPERTIES
  SKIP_UNITY_BUILD_INCLUSION ON)
target_compile_definitions(caffe_tests PRIVATE GTEST_HAS_TR1_TUPLE=0)

add_custom_target(benchmarks)
file(GLOB sources CONFIGURE_DEPENDS benchmarks/*.cpp)
foreach(source ${sources})
  get_filename_component(name ${source} NAME_WE)
  add_library(${name} MODULE EXCLUDE_FROM_ALL ${source})
  target_link_libraries(${name} PRIVATE caffe)
  add_dependencies(benchmarks ${name})
endforeach()
# It is preloaded, and must not bring a second libcaffe into the process.
set_target_properties(many_threads PROPERTIES LINK_LIBRARIES "OpenMP::OpenMP_CXX;${CMAKE_DL_LIBS}")
