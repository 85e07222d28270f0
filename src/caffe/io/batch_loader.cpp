#include "caffe/io/batch_loader.hpp"

#include <algorithm>

namespace caffe {

BatchLoader::BatchLoader(int rows, size_t bytes, int threads, Fill fill)
    : rows_(rows),
      chunk_((rows - 1) / threads + 1),
      fill_(std::move(fill)),
      lent_(new Slot(bytes)) {
  for (int i = 0; i < 2; ++i) {
    ahead_.emplace_back(new Slot(bytes));
    ahead_.back()->claimed = ahead_.back()->filled = rows;
  }
  try {
    while (threads-- > 0) workers_.emplace_back([this] { Work(); });
  } catch (...) {
    Stop();
    throw;
  }
}

BatchLoader::~BatchLoader() { Stop(); }

void BatchLoader::Stop() {
  std::unique_lock lock(mutex_);
  stopping_ = true;
  lock.unlock();
  queued_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

void BatchLoader::Queue(std::unique_ptr<Slot> slot, const Draw& draw) {
  slot->draw = draw;
  slot->claimed = slot->filled = 0;
  slot->failed_row = rows_;
  slot->error = nullptr;
  ahead_.push_back(std::move(slot));
}

const void* BatchLoader::Get(const Draw& draw) {
  const auto later = [&](uint64_t batches) {
    return Draw{draw.seed, draw.first + batches * draw.stride, draw.stride};
  };
  const auto take_front = [&](std::unique_lock<std::mutex>& lock) {
    progressed_.wait(lock, [&] { return ahead_.front()->filled == rows_; });
    auto slot = std::move(ahead_.front());
    ahead_.pop_front();
    return slot;
  };
  lent_->last_use.Set();
  std::unique_lock lock(mutex_);
  if (!(ahead_.front()->draw == draw)) {
    for (size_t i = 0; i < ahead_.size(); ++i)
      Queue(take_front(lock), later(i));
    queued_.notify_all();
  }
  Queue(std::exchange(lent_, take_front(lock)), later(2));
  lock.unlock();
  queued_.notify_all();
  if (lent_->error) std::rethrow_exception(lent_->error);
  return lent_->buffer;
}

void BatchLoader::Work() {
  std::unique_lock lock(mutex_);
  while (!stopping_) {
    const auto open =
        std::find_if(ahead_.begin(), ahead_.end(),
                     [&](const auto& slot) { return slot->claimed < rows_; });
    if (open == ahead_.end()) {
      queued_.wait(lock);
      continue;
    }
    Slot& slot = **open;
    const int begin = slot.claimed;
    const int end = slot.claimed += std::min(chunk_, rows_ - begin);
    lock.unlock();
    std::exception_ptr error;
    try {
      slot.last_use.JoinCardAndWait();
      fill_(slot.draw, begin, end, slot.buffer);
    } catch (...) {
      error = std::current_exception();
    }
    lock.lock();
    if (error && begin < slot.failed_row) {  // The same one, whoever is first.
      slot.failed_row = begin;
      slot.error = error;
    }
    slot.filled += end - begin;
    progressed_.notify_one();
  }
}

}  // namespace caffe
