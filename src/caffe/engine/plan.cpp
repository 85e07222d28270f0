#include "caffe/engine/plan.hpp"

#include <algorithm>
#include <iomanip>

#include "caffe/engine/compiler.hpp"
#include "caffe/layers/rows.hpp"
#include "caffe/system/memory_limit.hpp"

namespace caffe::engine {

static std::unique_ptr<Device> CurrentDevice(Engine engine) {
#ifdef CPU_ONLY
  if (rows::OnGpu()) NO_GPU;
#else
  if (rows::OnGpu()) return MakeGpuDevice(engine == Engine::kGraph);
#endif
  return MakeCpuDevice();
}

struct Plan::State {
  explicit State(const Plan& plan)
      : device(CurrentDevice(plan.engine_)),
        graph(plan.net_, *device,
              plan.precision_ == BFLOAT16 && device->has_bfloat()
                  ? Type::kBfloat
                  : Type::kFloat,
              plan.kept_),
        tape(plan.net_.layers().size()) {
    LOG_IF(WARNING, plan.precision_ == BFLOAT16 && !device->has_bfloat())
        << "Using float32: bfloat16 needs a CPU with AVX512-BF16, or a GPU of "
           "compute capability 8.0 or later.";
  }

  const Caffe::Brew mode = Caffe::mode();
  // First, because all the rest borrows from its pool.
  const std::unique_ptr<Device> device;
  Graph graph;
  Tape tape;
  /// The last segment compiled for each direction and first layer.
  std::map<std::pair<bool, int>, std::shared_ptr<const Segment>> compiled;

  // Of the pass under way.
  std::shared_ptr<const Segment> running;
  bool checked_memory = false;
};

Plan::Plan(Net<float>& net, Precision precision)
    : net_(net), precision_(precision) {}

Plan::~Plan() = default;

void Plan::ShareMemory(const std::vector<int>& kept) {
  kept_ = kept;
  state_.reset();
}

bool Plan::Run(bool backward, int layer, int start, int end, bool debug_info) {
  if (layer == start) StartPass(backward, start, end);
  REFUSE_IF(backward && !state_->graph.has_backward &&
            net_.layer_need_backward()[layer])
      << "A net in the TEST phase has no backward pass once it shares its "
         "memory.";
  const Segment* running = state_->running.get();
  if (!running || (backward ? layer < running->last : layer > running->last)) {
    const bool callbacks =
        backward ? net_.before_backward().size() + net_.after_backward().size()
                 : net_.before_forward().size() + net_.after_forward().size();
    // Whoever may look between two layers gets a pass of one layer at a time.
    const bool stepwise = debug_info || (callbacks && !kept_);
    RunSegment({backward, layer, stepwise ? layer : end, callbacks});
  }
  return state_->running->planned;
}

void Plan::StartPass(bool backward, int start, int end) {
  if (state_ && state_->mode != Caffe::mode()) {
    REFUSE_IF(backward) << "The mode has changed since the forward pass. Run "
                           "that again before the backward one.";
    state_.reset();
  }
  if (!state_) state_ = std::make_unique<State>(*this);
  State& state = *state_;
  state.checked_memory = backward;
  // A pass that failed leaves these behind.
  state.device->Discard();
  if (const auto failed = std::exchange(state.running, nullptr)) {
    for (const auto& [blob, pending] : failed->pending) {
      if (pending.value) pending.value->memory.reset();
    }
  }
  if (!backward) std::fill(&state.tape[start], &state.tape[end] + 1, nullptr);
}

void Plan::RunSegment(const Span& span) {
  State& state = *state_;
  Graph& graph = state.graph;
  auto& segment = state.compiled[{span.backward, span.first}];
  if (!segment || !segment->StillFits(span, state.running.get(), state.tape)) {
    if (!std::exchange(state.checked_memory, true)) {
      CheckPassFits<float>(net_, span.first, span.end, [&](int layer) {
        return !kept_ || !graph.planned(layer);
      });
    }
    auto fresh = Compile(graph, state.tape, span, state.running);
    const int64_t more =
        fresh->schedule.peak() - int64_t(state.device->pool.idle());
    RequireMemory(std::max<int64_t>(more, 0), rows::OnGpu());
    // A card charges for gaps, where the host pays only for pages in use.
    // Saved tensors pile up without gaps in one chunk, but passing ones do not.
    if (rows::OnGpu() &&
        fresh->schedule.growth() > fresh->schedule.peak() / 2) {
      state.device->pool.Reserve(fresh->schedule.peak());
    }
    segment = std::move(fresh);
  }
  for (const int id : segment->reads) {
    REFUSE_IF(graph.blob(id).hidden[span.backward])
        << "The net shares its memory, and has not kept blob '"
        << net_.blob_names()[id] << "'. Keep that blob, or run the whole pass.";
  }
  for (const auto [id, hidden] : segment->hides)
    graph.blob(id).hidden[span.backward] = hidden;
  state.running = segment;
  segment->schedule.Run(state.device->pool);
  state.device->Submit();
}

void Plan::Print(std::ostream& out) {
  State state(*this);
  const int last = net_.layers().size() - 1;
  std::map<Value, std::string> names;
  int64_t held = 0, peak = 0;
  for (const bool backward : {false, true}) {
    if (backward && !state.graph.has_backward) break;
    out << (backward ? "Backward:\n" : "Forward:\n");
    std::shared_ptr<const Segment> segment;
    for (int layer = backward ? last : 0; layer >= 0 && layer <= last;
         layer = segment->last + (backward ? -1 : 1)) {
      segment = Compile(state.graph, state.tape,
                        {backward, layer, backward ? 0 : last}, segment);
      segment->schedule.Print(out, names);
      if (!segment->planned) {
        out << "  " << std::left << std::setw(20) << net_.layer_names()[layer]
            << " " << net_.layers()[layer]->type() << ", by its own code\n";
        state.tape[layer] = std::make_shared<TapeEntry>();
      }
      for (const auto& record : segment->records) {
        std::fill(&state.tape[record->node->first],
                  &state.tape[record->node->last] + 1,
                  std::make_shared<TapeEntry>(TapeEntry{record}));
      }
      peak = std::max(peak, held + segment->schedule.peak());
      held += segment->schedule.growth();
    }
  }
  out << "Tensors take at most " << peak
      << " bytes, besides the blobs and the convolutions' scratch.\n";
}

shared_ptr<Plan> MakePlan(Net<float>& net, Precision precision) {
  if (ChosenEngine() != Engine::kCaffe) {
    return shared_ptr<Plan>(new Plan(net, precision));
  }
  LOG_IF(WARNING, precision == BFLOAT16)
      << "Using float32: Caffe's own layers have no bfloat16.";
  return {};
}

void ShareMemory(Net<float>& net, const std::vector<std::string>& keep) {
  const std::vector<std::string>& names = net.blob_names();
  std::vector<int> ids;
  for (const std::string& name : keep) {
    ids.push_back(std::find(names.begin(), names.end(), name) - names.begin());
    REFUSE_IF(ids.back() == names.size())
        << "The net has no blob '" << name << "' to keep.";
  }
  if (net.plan()) net.plan()->ShareMemory(ids);
}

void ShareMemory(Solver<float>& solver) {
  ShareMemory(*solver.net());
  for (const auto& net : solver.test_nets()) ShareMemory(*net);
}

void PrintPlan(Net<float>& net, std::ostream& out) {
  REFUSE_IF(!net.plan()) << "A net has no plan under CAFFE_ENGINE=CAFFE.";
  net.Reshape();
  net.plan()->Print(out);
}

bool HasBfloat16() {
  const Engine engine = ChosenEngine();
  return engine != Engine::kCaffe && CurrentDevice(engine)->has_bfloat();
}

}  // namespace caffe::engine
