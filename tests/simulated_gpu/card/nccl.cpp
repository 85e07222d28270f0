// NCCL's collectives, between threads. A call returns once every rank has made
// it, and the work itself then runs as late as any other.

#include <nccl.h>

#include <chrono>
#include <condition_variable>
#include <set>

#include "card.hpp"

using namespace simulated;

namespace {

struct Collective {
  enum Kind { kBroadcast, kReduce, kGather } kind;
  ncclDataType_t type;
  size_t count;
  int root;

  size_t bytes() const {
    return count * (type == ncclChar ? 1 : type == ncclFloat ? 4 : 8);
  }
  auto key() const { return std::tie(kind, type, count, root); }
};

struct Clique {
  explicit Clique(int ranks) : streams(ranks), operands(2 * ranks) {}

  // Of the call that the ranks are gathering for:
  Collective call;
  std::vector<std::pair<int, cudaStream_t>> streams;
  std::vector<Operand> operands;  // Each rank's source and target.
  size_t arrived = 0, round = 0;
  std::condition_variable all_arrived;
};

template <typename T>
void AddTo(std::vector<char>& sum, const void* term) {
  T* total = reinterpret_cast<T*>(sum.data());
  for (size_t i = 0; i < sum.size() / sizeof(T); ++i) {
    total[i] += static_cast<const T*>(term)[i];
  }
}

void RunCollective(Collective call, int ranks, void* const* at) {
  std::vector<char> result;
  for (int rank = 0; rank < ranks; ++rank) {
    const char* from = static_cast<char*>(at[2 * rank]);
    if (call.kind == Collective::kGather || rank == call.root) {
      result.insert(result.end(), from, from + call.bytes());
    } else if (call.kind == Collective::kReduce) {
      (call.type == ncclFloat ? AddTo<float> : AddTo<double>)(result, from);
    }
  }
  for (int rank = 0; rank < ranks; ++rank) {
    std::memcpy(at[2 * rank + 1], result.data(), result.size());
  }
}

}  // namespace

struct ncclComm : Handle {
  ncclComm(std::shared_ptr<Clique> clique, int rank, int card)
      : Handle("NCCL communicator"), clique(clique), rank(rank), card(card) {}

  const std::shared_ptr<Clique> clique;
  const int rank, card;
};

static ncclResult_t Join(ncclComm_t comm, cudaStream_t stream, Collective call,
                         const void* from, void* to) {
  std::unique_lock lock(mutex);
  Clique& clique = *Alive(comm).clique;
  const size_t ranks = clique.streams.size(), round = clique.round;
  if (clique.arrived && clique.call.key() != call.key()) {
    Fault("the ranks made different NCCL calls");
  }
  clique.call = call;
  clique.streams[comm->rank] = {comm->card, stream};
  Operand* mine = &clique.operands[2 * comm->rank];
  mine[0] = {from, call.bytes(), 1};
  mine[1] = {to, call.bytes() * (call.kind == Collective::kGather ? ranks : 1),
             1};
  for (int i = 0; i < 2; ++i) {
    const auto block = Locate(mine[i], "NCCL").allocation;
    if (block && block->card != comm->card)
      Fault("NCCL was given memory of another card");
  }
  if (++clique.arrived < ranks) {
    if (!clique.all_arrived.wait_for(lock, std::chrono::minutes(2),
                                     [&] { return clique.round != round; })) {
      Fault("a rank never joined an NCCL call");
    }
    return ncclSuccess;
  }
  SubmitJointly(clique.streams, {"NCCL", clique.operands, [=](void* const* at) {
                                   RunCollective(call, ranks, at);
                                 }});
  clique.arrived = 0;
  ++clique.round;
  clique.all_arrived.notify_all();
  return ncclSuccess;
}

const char* ncclGetErrorString(ncclResult_t result) {
  return result == ncclSuccess ? "no error" : "invalid usage";
}

ncclResult_t ncclCommInitAll(ncclComm_t* comms, int ranks, const int* cards) {
  const std::lock_guard lock(mutex);
  const std::set<int> distinct(cards, cards + ranks);
  if (int(distinct.size()) != ranks || *distinct.rbegin() >= kCards)
    return ncclInvalidUsage;
  const auto clique = std::make_shared<Clique>(ranks);
  for (int i = 0; i < ranks; ++i) comms[i] = new ncclComm(clique, i, cards[i]);
  return ncclSuccess;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  *id = {};
  return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t* comm, int ranks, ncclUniqueId, int) {
  if (ranks > 1) Fault("NCCL between processes is not simulated");
  const int card = CurrentCard();
  return ncclCommInitAll(comm, 1, &card);
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  return Destroy<ncclResult_t>(comm);
}

ncclResult_t ncclCommCount(ncclComm_t comm, int* ranks) {
  const std::lock_guard lock(mutex);
  *ranks = Alive(comm).clique->streams.size();
  return ncclSuccess;
}

ncclResult_t ncclCommUserRank(ncclComm_t comm, int* rank) {
  const std::lock_guard lock(mutex);
  *rank = Alive(comm).rank;
  return ncclSuccess;
}

ncclResult_t ncclBcast(void* values, size_t count, ncclDataType_t type,
                       int root, ncclComm_t comm, cudaStream_t stream) {
  return Join(comm, stream, {Collective::kBroadcast, type, count, root}, values,
              values);
}

ncclResult_t ncclAllReduce(const void* from, void* to, size_t count,
                           ncclDataType_t type, ncclRedOp_t, ncclComm_t comm,
                           cudaStream_t stream) {
  return Join(comm, stream, {Collective::kReduce, type, count, 0}, from, to);
}

ncclResult_t ncclAllGather(const void* from, void* to, size_t count,
                           ncclDataType_t type, ncclComm_t comm,
                           cudaStream_t stream) {
  return Join(comm, stream, {Collective::kGather, type, count, 0}, from, to);
}
