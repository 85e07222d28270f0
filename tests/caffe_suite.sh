#!/bin/sh
# caffe_suite.sh BUILD [GTEST_OPTION...]
# Runs Caffe's own C++ tests, which use one core each, in a part for each core.
cd "$1/caffe-source" && shift || exit
export GLOG_minloglevel=2 OMP_WAIT_POLICY=passive
GTEST_TOTAL_SHARDS=$(nproc | awk '{ print ($1 > 4 ? 4 : $1) }')
export GTEST_TOTAL_SHARDS
seq 0 $((GTEST_TOTAL_SHARDS - 1)) | xargs -P 0 -I PART sh -c '
  log=../caffe_tests.PART.log
  GTEST_SHARD_INDEX=PART ../caffe_tests "$@" >$log 2>&1
  status=$?
  grep -v -e "^\[ *OK \]" -e "^\[ RUN " -e "^\[---" -e "^$" $log
  [ $status = 0 ] || { tail -n 5 $log; exit 1; }' sh "$@"
