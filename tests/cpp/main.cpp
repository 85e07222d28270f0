#include <gtest/gtest.h>

#include "caffe/common.hpp"

int main(int argc, char** argv) {
  testing::InitGoogleTest(&argc, argv);
  FLAGS_logtostderr = true;
  FLAGS_minloglevel = google::GLOG_WARNING;
  caffe::GlobalInit(&argc, &argv);
  return RUN_ALL_TESTS();
}
