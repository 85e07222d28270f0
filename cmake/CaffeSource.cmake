# Obtains Caffe and leaves it, patched, in CAFFE_ROOT.
set(CAFFE_SOURCE "$ENV{CAFFE_SOURCE}" CACHE PATH
  "A tarball or checkout of BVLC Caffe; empty for Debian's source package")
if(NOT "$ENV{CAFFE_SOURCE}" STREQUAL "")
  set(CAFFE_SOURCE "$ENV{CAFFE_SOURCE}")
endif()
set(CAFFE_ROOT ${PROJECT_BINARY_DIR}/caffe-source)
set(CAFFE_SHA256
  e0eb3f06794f7402c77b7dec8e8480273ee1a1bb192e9122b621a69d4147ad0c)
string(CONCAT remedy "Set CAFFE_SOURCE to a tarball or an unchanged checkout "
  "of BVLC Caffe's master branch (commit 99bd997 or later), and build again.")

function(download_caffe tarball)
  if(NOT EXISTS ${tarball})
    message(STATUS "Downloading Debian's source package of Caffe")
    set(scratch ${PROJECT_BINARY_DIR}/apt)
    file(MAKE_DIRECTORY ${scratch})
    execute_process(COMMAND sh ${CMAKE_CURRENT_LIST_DIR}/fetch_caffe.sh
      WORKING_DIRECTORY ${scratch} OUTPUT_VARIABLE log ERROR_VARIABLE log)
    file(REMOVE_RECURSE ${scratch})
    if(NOT EXISTS ${tarball})
      message(FATAL_ERROR "apt could not get Debian 11's source package "
        "`caffe`. ${remedy}\n${log}")
    endif()
  endif()
  file(SHA256 ${tarball} found)
  if(NOT found STREQUAL CAFFE_SHA256)
    message(FATAL_ERROR "${tarball} has SHA-256 ${found}, not ${CAFFE_SHA256}. "
      "Delete it to download it again. Or: ${remedy}")
  endif()
endfunction()

function(patch_caffe source patches)
  set(stage ${PROJECT_BINARY_DIR}/caffe-stage)
  file(REMOVE_RECURSE ${stage})
  set(unpacked ${source})
  if(NOT IS_DIRECTORY ${source})
    set(unpacked ${stage}/unpacked)
    file(ARCHIVE_EXTRACT INPUT ${source} DESTINATION ${unpacked})
  endif()
  # Debian's tarball has no top folder, and GitHub's has one.
  file(GLOB top ${unpacked}/src/caffe/net.cpp ${unpacked}/*/src/caffe/net.cpp)
  if(NOT top)
    message(FATAL_ERROR "${source} does not hold Caffe. ${remedy}")
  endif()
  list(GET top 0 top)
  get_filename_component(top ${top}/../../.. ABSOLUTE)
  file(COPY ${top}/LICENSE ${top}/include ${top}/src ${top}/tools ${top}/python
    ${top}/models DESTINATION ${stage}/tree NO_SOURCE_PERMISSIONS)
  file(COPY ${top}/examples/images DESTINATION ${stage}/tree/examples
    NO_SOURCE_PERMISSIONS)

  foreach(patch ${patches})
    execute_process(COMMAND patch -p1 --force --fuzz=0 --no-backup-if-mismatch
        --input ${patch}
      WORKING_DIRECTORY ${stage}/tree
      RESULT_VARIABLE failed OUTPUT_VARIABLE log ERROR_VARIABLE log)
    if(failed)
      message(FATAL_ERROR "${patch} does not apply to ${source}. ${remedy}\n"
        "${failed} ${log}")
    endif()
  endforeach()
  foreach(proto ${protos})
    file(READ ${proto} messages)
    file(APPEND ${stage}/tree/src/caffe/proto/caffe.proto "\n${messages}")
  endforeach()

  # Unchanged files keep their times, so a new patch rebuilds only its part.
  file(GLOB_RECURSE files RELATIVE ${stage}/tree ${stage}/tree/*)
  foreach(file ${files})
    get_filename_component(folder ${CAFFE_ROOT}/${file} DIRECTORY)
    file(MAKE_DIRECTORY ${folder})
    file(COPY_FILE ${stage}/tree/${file} ${CAFFE_ROOT}/${file}
      ONLY_IF_DIFFERENT)
  endforeach()
  file(REMOVE_RECURSE ${stage})
endfunction()

if(CAFFE_SOURCE)
  get_filename_component(source ${CAFFE_SOURCE} ABSOLUTE
    BASE_DIR ${PROJECT_SOURCE_DIR})
  if(NOT EXISTS ${source})
    message(FATAL_ERROR "${source} does not exist. ${remedy}")
  endif()
else()
  set(source ${PROJECT_BINARY_DIR}/caffe.tar.gz)
  download_caffe(${source})
endif()
file(GLOB patches CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/patches/*.patch)
file(GLOB protos CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/proto/*.proto)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS
  ${patches} ${protos})
patch_caffe(${source} "${patches}")
