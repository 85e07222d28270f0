#ifndef CAFFE_ENGINE_GPU_CARD_HPP_
#define CAFFE_ENGINE_GPU_CARD_HPP_

#include <cstddef>
#include <functional>
#include <memory>

namespace caffe::engine {

/// Memory on the current card. If the card has memory pools, neither taking nor
/// freeing it waits for the card, which could deadlock against another thread's
/// reduction.
std::shared_ptr<void> AllocateOnCard(size_t size);

/// Owns something of the current card's. Its last owner may be in another mode,
/// on another thread or card, or outlive CUDA, so `release` may fail.
std::shared_ptr<void> OwnOnCard(void* object,
                                std::function<void(void*)> release);

bool CardHasBfloat();

}  // namespace caffe::engine

#endif  // CAFFE_ENGINE_GPU_CARD_HPP_
