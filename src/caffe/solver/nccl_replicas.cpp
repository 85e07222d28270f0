#ifdef USE_NCCL
#include "caffe/solver/nccl_replicas.hpp"

#include <algorithm>
#include <cstring>

namespace caffe {

void NcclReplicas::Fenced(const std::function<ncclResult_t()>& launch) {
  if (*barrier_) (*barrier_)->wait();
  NCCL_CHECK(launch());
  if (*barrier_) (*barrier_)->wait();
}

vector<string> NcclReplicas::AllGather(const string& mine) {
  // NCCL gathers equal sizes only, so the sizes go first.
  const size_t size = mine.size();
  const string all_sizes = GatherPadded(
      string(reinterpret_cast<const char*>(&size), sizeof size), sizeof size);
  vector<size_t> sizes(all_sizes.size() / sizeof size);
  std::memcpy(sizes.data(), all_sizes.data(), all_sizes.size());

  const size_t padded = *std::max_element(sizes.begin(), sizes.end());
  const string all = padded ? GatherPadded(mine, padded) : string();
  vector<string> parts;
  for (size_t rank = 0; rank < sizes.size(); ++rank) {
    parts.push_back(all.substr(rank * padded, sizes[rank]));
  }
  return parts;
}

string NcclReplicas::GatherPadded(const string& mine, size_t size) {
  int ranks, rank;
  NCCL_CHECK(ncclCommCount(*comm_, &ranks));
  NCCL_CHECK(ncclCommUserRank(*comm_, &rank));
  string all(size * ranks, '\0');
  if (!buffer_ || buffer_->size() < all.size()) {
    buffer_.reset(new SyncedMemory(2 * all.size()));
  }
  char* device = static_cast<char*>(buffer_->mutable_gpu_data());
  CUDA_CHECK(cudaMemcpy(device + rank * size, mine.data(), mine.size(),
                        cudaMemcpyHostToDevice));
  Fenced([&] {
    return ncclAllGather(device + rank * size, device, size, ncclChar, *comm_,
                         nullptr);
  });
  CUDA_CHECK(
      cudaMemcpy(all.data(), device, all.size(), cudaMemcpyDeviceToHost));
  return all;
}

}  // namespace caffe
#endif  // USE_NCCL
