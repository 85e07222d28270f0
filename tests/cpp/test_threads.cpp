#include <atomic>
#include <boost/thread.hpp>
#include <chrono>
#include <thread>

#include "caffe/internal_thread.hpp"
#include "gtest/gtest.h"

namespace caffe {
namespace {

struct SlowReader : InternalThread {
  void InternalThreadEntry() override {
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
    finished = true;
  }
  std::atomic<bool> finished = false;
};

/// As an NCCL worker, which frees its data layers while it is being stopped.
struct InterruptedOwner : InternalThread {
  void InternalThreadEntry() override {
    while (!boost::this_thread::interruption_requested()) {
      std::this_thread::yield();
    }
    reader.StartInternalThread();
    reader.StopInternalThread();
    waited = reader.finished;
  }
  SlowReader reader;
  bool waited = false;
};

TEST(InternalThreads, AnInterruptedThreadStillJoinsItsOwn) {
  InterruptedOwner owner;
  owner.StartInternalThread();
  owner.StopInternalThread();
  EXPECT_TRUE(owner.waited);
}

}  // namespace
}  // namespace caffe
