# Caffe's command-line tools, in bin/.
foreach(tool caffe compute_image_mean convert_imageset extract_features
    upgrade_net_proto_binary upgrade_net_proto_text upgrade_solver_proto_text)
  add_library(${tool}_objects OBJECT ${CAFFE_ROOT}/tools/${tool}.cpp)
  target_link_libraries(${tool}_objects PUBLIC caffe)
  # Their time goes to libcaffe, so optimizing them only slows the build.
  target_compile_options(${tool}_objects PRIVATE -O0)
  target_compile_definitions(${tool}_objects PRIVATE main=CaffeToolMain)
  set_target_properties(${tool}_objects PROPERTIES POSITION_INDEPENDENT_CODE ON)

  add_executable(${tool}_tool src/tools/main.cpp)
  target_link_libraries(${tool}_tool PRIVATE ${tool}_objects)
  set_target_properties(${tool}_tool PROPERTIES OUTPUT_NAME ${tool}
    RUNTIME_OUTPUT_DIRECTORY bin)
  set_property(TARGET ${tool}_tool APPEND PROPERTY INSTALL_RPATH $ORIGIN/..)
  install(TARGETS ${tool}_tool DESTINATION caffe/bin)
endforeach()
install(FILES ${CAFFE_ROOT}/python/draw_net.py
  ${CAFFE_ROOT}/tools/extra/extract_seconds.py
  ${CAFFE_ROOT}/tools/extra/parse_log.py DESTINATION caffe/bin)
install(TARGETS caffe DESTINATION caffe)
install(FILES ${CAFFE_ROOT}/LICENSE DESTINATION caffe)
