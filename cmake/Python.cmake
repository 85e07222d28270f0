# The caffe package: Caffe's Python files, our extension module and our additions.
find_package(Python 3.11 QUIET COMPONENTS Interpreter Development.Module)
if(Python_FOUND)
  find_package(pybind11 2.12 QUIET CONFIG HINTS ${Python_SITELIB}/pybind11)
endif()
if(NOT pybind11_FOUND)
  set(level STATUS)
  if(SKBUILD)
    set(level FATAL_ERROR)
  endif()
  message(${level} "No pycaffe: it needs Python 3.11 or later with its headers "
    "(python3-dev) and `pip install pybind11`.")
  return()
endif()

file(GLOB bindings CONFIGURE_DEPENDS python/bindings/*.cpp)
pybind11_add_module(_caffe NO_EXTRAS ${bindings})
target_link_libraries(_caffe PRIVATE caffe_objects)
target_compile_options(_caffe PRIVATE -O1 -Wno-attributes)  # Glue: compile time matters more.
# Hidden symbols would give the module empty copies of Caffe's registries.
set_target_properties(_caffe PROPERTIES CXX_VISIBILITY_PRESET default
  UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
set_property(TARGET _caffe APPEND PROPERTY INSTALL_RPATH $ORIGIN)

file(GLOB modules ${CAFFE_ROOT}/python/caffe/*.py)
install(TARGETS _caffe DESTINATION caffe)
install(FILES ${modules} DESTINATION caffe)
install(DIRECTORY ${CAFFE_ROOT}/python/caffe/imagenet DESTINATION caffe)
install(DIRECTORY python/pycaffe/ DESTINATION caffe PATTERN __pycache__ EXCLUDE)
file(TOUCH ${generated}/__init__.py)
install(FILES ${generated}/__init__.py ${generated}/caffe/proto/caffe_pb2.py
  ${generated}/caffe/proto/caffe_pb2.pyi ${CAFFE_ROOT}/src/caffe/proto/caffe.proto
  DESTINATION caffe/proto)
