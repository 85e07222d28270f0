# Obtains Caffe and leaves it, patched, in CAFFE_ROOT.
set(CAFFE_SOURCE "$ENV{CAFFE_SOURCE}" CACHE PATH
  "A tarball or checkout of BVLC Caffe; empty to download it")
if(NOT "$ENV{CAFFE_SOURCE}" STREQUAL "")
  set(CAFFE_SOURCE "$ENV{CAFFE_SOURCE}")
endif()
set(CAFFE_ROOT ${PROJECT_BINARY_DIR}/caffe-source)
set(CAFFE_REPOSITORY https://github.com/BVLC/caffe.git CACHE STRING
  "Where Caffe comes from when apt does not have it")
set(CAFFE_COMMIT 99bd99795dcdf0b1d3086a8d67ab1782a8a08383 CACHE STRING
  "The full hash of the commit to take from there")
# Of Debian's archive of that commit.
set(CAFFE_SHA256
  e0eb3f06794f7402c77b7dec8e8480273ee1a1bb192e9122b621a69d4147ad0c)
string(CONCAT remedy "Set CAFFE_SOURCE to a tarball or an unchanged checkout "
  "of BVLC Caffe's master branch (commit 99bd997 or later), and build again.")

# Sets `source` to an archive of CAFFE_COMMIT: Debian's, or else upstream's.
function(download_caffe)
  set(debian ${PROJECT_BINARY_DIR}/caffe.tar.gz)
  set(upstream ${PROJECT_BINARY_DIR}/caffe-${CAFFE_COMMIT}.tar)
  if(NOT EXISTS ${debian} AND NOT EXISTS ${upstream})
    message(STATUS "Downloading Caffe")
    set(scratch ${PROJECT_BINARY_DIR}/download)
    file(REMOVE_RECURSE ${scratch})
    file(MAKE_DIRECTORY ${scratch})
    execute_process(COMMAND sh ${CMAKE_CURRENT_LIST_DIR}/fetch_caffe.sh
        ${debian} ${upstream} ${CAFFE_REPOSITORY} ${CAFFE_COMMIT}
      WORKING_DIRECTORY ${scratch}
      RESULT_VARIABLE failed OUTPUT_VARIABLE log ERROR_VARIABLE log)
    file(REMOVE_RECURSE ${scratch})
    if(failed)
      message(FATAL_ERROR "apt could not get Debian 11's source package "
        "`caffe`, nor git commit ${CAFFE_COMMIT} of ${CAFFE_REPOSITORY}. "
        "${remedy}\n${log}")
    endif()
  endif()
  if(EXISTS ${upstream})
    set(source ${upstream} PARENT_SCOPE)
    return()
  endif()
  file(SHA256 ${debian} found)
  if(NOT found STREQUAL CAFFE_SHA256)
    message(FATAL_ERROR "${debian} has SHA-256 ${found}, not ${CAFFE_SHA256}. "
      "Delete it to download it again. Or: ${remedy}")
  endif()
  set(source ${debian} PARENT_SCOPE)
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
  download_caffe()
endif()
set(CAFFE_ORIGINAL ${source} CACHE INTERNAL "For the tests of this file")
file(GLOB patches CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/patches/*.patch)
file(GLOB protos CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/proto/*.proto)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS
  ${patches} ${protos})
patch_caffe(${source} "${patches}")
