// Streams, events and graphs.
//
// Work runs as late as CUDA allows: when the host waits, and then only what
// that wait requires. So whatever lacks a dependency finds old values.

#include <algorithm>
#include <chrono>

#include "card.hpp"

namespace simulated {

struct Stream {
  struct Work {
    std::vector<Mark> after;
    std::function<void()> run;
  };

  int card;
  bool blocking;  ///< It takes turns with its card's default stream.
  std::deque<Work> queue;
  size_t done = 0;
  std::optional<std::vector<Task>> capture;
};

}  // namespace simulated

using namespace simulated;

struct CUstream_st : Handle {
  CUstream_st() : Handle("stream") {}
  std::shared_ptr<Stream> stream;
};

struct CUevent_st : Handle {
  CUevent_st() : Handle("event") {}
  const int card = CurrentCard();
  Mark mark;
  std::chrono::steady_clock::time_point recorded;
};

struct CUgraph_st : Handle {
  CUgraph_st() : Handle("graph") {}
  const int card = CurrentCard();
  std::vector<Task> tasks;
};

struct CUgraphExec_st : CUgraph_st {};

namespace simulated {
namespace {

struct CardStreams {
  std::shared_ptr<Stream> standard;
  std::vector<std::shared_ptr<Stream>> busy;  ///< Blocking ones with work.
  int blocking_captures = 0;
};

CardStreams& StreamsOf(int card) {
  static auto* const all = new CardStreams[kCards];
  if (!all[card].standard) all[card].standard.reset(new Stream{card, false});
  return all[card];
}

std::shared_ptr<Stream> Resolve(cudaStream_t given, int card) {
  if (given) return Alive(given).stream;
  if (StreamsOf(card).blocking_captures) {
    Fault("the default stream was used while a blocking one was captured");
  }
  return StreamsOf(card).standard;
}

std::shared_ptr<Stream> Uncaptured(cudaStream_t given, int card,
                                   const char* name) {
  std::shared_ptr<Stream> stream = Resolve(given, card);
  if (stream->capture)
    Fault(std::string(name) + " was called during a capture");
  return stream;
}

void RequireCard(int card, int expected, const std::string& what) {
  if (card != expected) Fault(what + " of another card");
}

Mark End(const std::shared_ptr<Stream>& stream) {
  return {stream, stream->done + stream->queue.size()};
}

bool Reached(const Mark& mark) {
  return !mark.stream || mark.stream->done >= mark.position;
}

/// What new work on the stream must follow, besides the stream's own.
std::vector<Mark> Implicit(const std::shared_ptr<Stream>& stream) {
  CardStreams& card = StreamsOf(stream->card);
  std::vector<Mark> marks;
  if (stream->blocking) marks.push_back(End(card.standard));
  if (stream == card.standard) {
    // The newest first, which is the least helpful order.
    for (; !card.busy.empty(); card.busy.pop_back()) {
      marks.push_back(End(card.busy.back()));
    }
  }
  return marks;
}

void Queue(const std::shared_ptr<Stream>& stream, std::function<void()> run,
           std::vector<Mark> after = {}) {
  for (Mark& mark : Implicit(stream)) after.push_back(std::move(mark));
  stream->queue.push_back({std::move(after), std::move(run)});
  auto& busy = StreamsOf(stream->card).busy;
  if (stream->blocking && !std::count(busy.begin(), busy.end(), stream)) {
    busy.push_back(stream);
  }
}

void RunUpTo(const Mark& mark) {
  while (!Reached(mark)) {
    Stream& stream = *mark.stream;
    const Stream::Work work = std::move(stream.queue.front());
    for (const Mark& before : work.after) RunUpTo(before);
    if (work.run) work.run();
    stream.queue.pop_front();
    ++stream.done;
  }
}

void WaitFor(const Mark& mark) {
  waits += !Reached(mark);
  RunUpTo(mark);
}

/// Checks the task's pointers as they stand now, and returns its work.
std::function<void()> Bind(Task task, int card, const std::string& user) {
  std::vector<Located> arrays;
  for (const Operand& operand : task.operands) {
    const auto& block = arrays.emplace_back(Locate(operand, user)).allocation;
    if (!block || block->card == kHost) continue;
    if (!task.crosses_cards)
      RequireCard(block->card, card, user + " was given memory");
    counts.traffic += operand.size;
  }
  if (!settings.arithmetic) return nullptr;
  return [arrays = std::move(arrays), run = std::move(task.run)] {
    std::vector<void*> places;
    for (const auto& [block, offset] : arrays) {
      places.push_back(block ? block->values() + offset : nullptr);
    }
    if (!settings.trace) return run(places.data());
    Trace(arrays, [&] { run(places.data()); });
  };
}

}  // namespace

void Submit(cudaStream_t given, Task task) {
  const std::shared_ptr<Stream> stream = Resolve(given, CurrentCard());
  const std::string name = task.name;
  RequireCard(stream->card, CurrentCard(), name + " was queued on a stream");
  if (stream->capture) return stream->capture->push_back(std::move(task));
  ++counts.launches;
  Queue(stream, Bind(std::move(task), stream->card, name));
}

void SubmitJointly(const std::vector<std::pair<int, cudaStream_t>>& streams,
                   Task task) {
  const char* name = task.name;
  std::vector<Mark> ends;
  for (const auto& [card, given] : streams) {
    const std::shared_ptr<Stream> stream = Uncaptured(given, card, name);
    RequireCard(stream->card, card,
                std::string(name) + " was queued on a stream");
    Queue(stream, nullptr);
    ends.push_back(End(stream));
    ++counts.launches;
  }
  task.crosses_cards = true;
  const std::shared_ptr<Stream> joint(new Stream{0, false});
  Queue(joint, Bind(std::move(task), 0, name), ends);
  for (const Mark& end : ends) Queue(end.stream, nullptr, {End(joint)});
}

void Note(cudaStream_t given, const char* name, std::function<void()> run) {
  Queue(Uncaptured(given, CurrentCard(), name), std::move(run));
}

void Wait(cudaStream_t given, const char* name) {
  const std::shared_ptr<Stream> stream = Uncaptured(given, CurrentCard(), name);
  CardStreams& card = StreamsOf(stream->card);
  if (stream == card.standard && !card.busy.empty()) Queue(stream, nullptr);
  WaitFor(End(stream));
}

}  // namespace simulated

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  const std::lock_guard lock(mutex);
  *stream = new CUstream_st;
  (*stream)->stream.reset(
      new Stream{CurrentCard(), flags != cudaStreamNonBlocking});
  return cudaSuccess;
}

cudaError_t cudaStreamCreate(cudaStream_t* stream) {
  return cudaStreamCreateWithFlags(stream, cudaStreamDefault);
}

cudaError_t cudaStreamDestroy(cudaStream_t given) {
  const std::lock_guard lock(mutex);
  Alive(given);
  // Its work is still done, though nothing can wait for it any more.
  RunUpTo(End(Uncaptured(given, kHost, "cudaStreamDestroy")));
  delete given;
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  const std::lock_guard lock(mutex);
  Wait(stream, "cudaStreamSynchronize");
  TrimPools();
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event,
                                unsigned) {
  const std::lock_guard lock(mutex);
  Queue(Uncaptured(stream, CurrentCard(), "cudaStreamWaitEvent"), nullptr,
        {Alive(event).mark});
  return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t* event) {
  return Create<cudaError_t>(event);
}
cudaError_t cudaEventDestroy(cudaEvent_t event) {
  return Destroy<cudaError_t>(event);
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t given) {
  const std::lock_guard lock(mutex);
  const auto stream = Uncaptured(given, CurrentCard(), "cudaEventRecord");
  RequireCard(stream->card, Alive(event).card, "an event was put on a stream");
  Queue(stream, nullptr);
  event->mark = End(stream);
  event->recorded = std::chrono::steady_clock::now();
  return cudaSuccess;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  const std::lock_guard lock(mutex);
  WaitFor(Alive(event).mark);
  TrimPools();
  return cudaSuccess;
}

/// The host's time between the two calls, which says nothing of any card.
cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start,
                                 cudaEvent_t end) {
  const std::lock_guard lock(mutex);
  if (!Alive(start).mark.stream || !Alive(end).mark.stream ||
      start->card != end->card) {
    return Refuse(cudaErrorInvalidResourceHandle);
  }
  if (!Reached(start->mark) || !Reached(end->mark)) {
    Fault("an event's time was read without waiting for it");
  }
  using Milliseconds = std::chrono::duration<float, std::milli>;
  *milliseconds = Milliseconds(end->recorded - start->recorded).count();
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t given, cudaStreamCaptureMode) {
  const std::lock_guard lock(mutex);
  if (!given) Fault("the default stream cannot be captured");
  const auto stream = Uncaptured(given, kHost, "cudaStreamBeginCapture");
  stream->capture.emplace();
  StreamsOf(stream->card).blocking_captures += stream->blocking;
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t given, cudaGraph_t* graph) {
  const std::lock_guard lock(mutex);
  Stream& stream = *Alive(given).stream;
  if (!stream.capture) Fault("a capture was ended that had not begun");
  std::vector<Task> tasks = *std::exchange(stream.capture, std::nullopt);
  StreamsOf(stream.card).blocking_captures -= stream.blocking;
  *graph = nullptr;
  if (settings.failed_capture == 1)
    return Refuse(cudaErrorStreamCaptureInvalidated);
  *graph = new CUgraph_st;
  (*graph)->tasks = std::move(tasks);
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* ready,
                                          cudaGraph_t graph,
                                          unsigned long long) {
  const std::lock_guard lock(mutex);
  if (settings.failed_capture == 2) return Refuse(cudaErrorMemoryAllocation);
  *ready = new CUgraphExec_st;
  (*ready)->tasks = Alive(graph).tasks;
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t ready, cudaStream_t given) {
  const std::lock_guard lock(mutex);
  const auto stream = Uncaptured(given, CurrentCard(), "cudaGraphLaunch");
  RequireCard(stream->card, Alive(ready).card, "a graph was put on a stream");
  ++counts.launches;
  ++counts.replays;
  for (const Task& task : ready->tasks) {
    Queue(stream,
          Bind(task, stream->card, task.name + std::string(" in a graph")));
  }
  return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  return Destroy<cudaError_t>(graph);
}
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t ready) {
  return Destroy<cudaError_t>(ready);
}
