# libcaffe: Caffe and our layer in one shared library, so that the linker drops
# no layer's registration and the tools and Python see the same registry.
set(generated ${PROJECT_BINARY_DIR}/generated)
file(MAKE_DIRECTORY ${generated})
add_custom_command(
  OUTPUT ${generated}/caffe/proto/caffe.pb.cc ${generated}/caffe/proto/caffe.pb.h
    ${generated}/caffe/proto/caffe_pb2.py ${generated}/caffe/proto/caffe_pb2.pyi
  COMMAND protobuf::protoc -I ${CAFFE_ROOT}/src --cpp_out ${generated}
    --python_out ${generated} --pyi_out ${generated} caffe/proto/caffe.proto
  DEPENDS ${CAFFE_ROOT}/src/caffe/proto/caffe.proto VERBATIM)

set(patterns *.cpp)
if(WITH_GPU)
  list(APPEND patterns *.cu)
endif()
foreach(pattern ${patterns})
  file(GLOB_RECURSE found ${CAFFE_ROOT}/src/caffe/${pattern})
  list(FILTER found EXCLUDE REGEX "/src/caffe/test/")
  list(APPEND theirs ${found})
  file(GLOB_RECURSE found CONFIGURE_DEPENDS src/caffe/${pattern})
  list(FILTER found EXCLUDE REGEX "/src/caffe/engine/")
  list(APPEND ours ${found})
  file(GLOB_RECURSE found CONFIGURE_DEPENDS src/kernels/${pattern})
  list(APPEND kernels ${found})
endforeach()

add_library(caffe SHARED ${theirs} ${ours} ${kernels}
  ${generated}/caffe/proto/caffe.pb.cc)
target_include_directories(caffe PUBLIC include)
target_include_directories(caffe SYSTEM PUBLIC ${CAFFE_ROOT}/include ${generated})
target_link_libraries(caffe PUBLIC caffe_dependencies)
target_compile_options(caffe PRIVATE
  $<$<COMPILE_LANGUAGE:CXX>:-fno-semantic-interposition>)
# Messages name files from the top of their tree, not of the build machine.
target_compile_options(caffe PUBLIC
  $<$<COMPILE_LANGUAGE:CXX>:-ffile-prefix-map=${PROJECT_SOURCE_DIR}/=>
  $<$<COMPILE_LANGUAGE:CXX>:-ffile-prefix-map=${CAFFE_ROOT}/=>)

# Caffe's headers take most of the time to compile, so files go in batches.
set_target_properties(caffe PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
function(batch_sources name size)
  set(index 0)
  foreach(source ${ARGN})
    math(EXPR batch "${index} / ${size}")
    math(EXPR index "${index} + 1")
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${name}${batch})
  endforeach()
endfunction()
batch_sources(caffe 32 ${theirs})
batch_sources(ours 32 ${ours})
# Loops with a square root or a choice vectorize only with the last two.
set_source_files_properties(${kernels} PROPERTIES COMPILE_OPTIONS
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-fno-math-errno;-fno-trapping-math>")
