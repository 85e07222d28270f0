#include "caffe/engine/plan.hpp"

#include <algorithm>
#include <optional>
#include <string_view>

#include "caffe/engine/fusion.hpp"
#include "caffe/engine/settings.hpp"
#include "caffe/system/memory_limit.hpp"

namespace caffe::engine {
namespace {

std::unique_ptr<Device> CurrentDevice(Engine engine) {
#ifdef CPU_ONLY
  if (OnGpu()) NO_GPU;
#else
  if (OnGpu()) return MakeGpuDevice(engine == Engine::kGraph);
#endif
  return MakeCpuDevice();
}

class NetPlan : public Plan {
 public:
  NetPlan(Net<float>& net, Precision precision)
      : net_(net), graph_{net}, asks_bfloat_(precision == BFLOAT16) {}

  void ShareMemory(const std::vector<int>& watched) override {
    kept_ = watched;
    Clear();
  }

  bool Forward(int layer, int start, int end, bool debug_info) override {
    if (layer == start) StartForward(start, end);
    const bool callbacks =
        !net_.before_forward().empty() || !net_.after_forward().empty();
    if (debug_info || (callbacks && !kept_)) end = layer;
    if (layer >= next_) {
      Dissolve(layer);
      Stage* stage = &joined_[layer];
      stage->planned =
          stage->last > layer && stage->last <= end && Covers(*stage);
      if (!stage->planned) {
        stage = &alone_[layer];
        stage->planned = Covers(*stage);
      }
      Forget(stage->first, stage->last);
      stage->planned ? RunForward(*stage) : HandOver(layer, false);
      std::fill(&ran_[stage->first], &ran_[stage->last] + 1, stage);
      next_ = stage->last + 1;
    }
    return EndLayer(ran_[layer]->planned, layer == end, callbacks, false);
  }

  bool Backward(int layer, int start, int end, bool debug_info) override {
    if (layer == start) StartBackward(start);
    const bool callbacks =
        !net_.before_backward().empty() || !net_.after_backward().empty();
    if (debug_info || (callbacks && !kept_)) end = layer;
    bool planned = true;
    if (layer <= next_ && net_.layer_need_backward()[layer]) {
      if (ran_[layer] &&
          (ran_[layer]->last > layer || ran_[layer]->first < end)) {
        Dissolve(layer);
      }
      REFUSE_IF(!graph_.backward)
          << "A net in the TEST phase has no backward pass once it shares its "
             "memory.";
      REFUSE_IF(!ran_[layer] && kept_)
          << "A net that shares its memory needs a forward pass before each "
             "backward one.";
      if (!ran_[layer]) Replay(layer, {});
      Stage& stage = *ran_[layer];
      planned = stage.planned;
      planned ? RunBackward(stage, end) : HandOver(layer, true);
      if (planned && kept_) Forget(stage.first, stage.last);
      next_ = stage.first - 1;
    }
    return EndLayer(planned, layer == end, callbacks, true);
  }

 private:
  Blob<float>& blob(int id) const { return *net_.blobs()[id]; }

  void Clear() {
    moving_.clear();
    ran_.clear();
    alone_.clear();
    joined_.clear();
    device_.reset();
  }

  /// Decides the stages, for the current mode.
  void Build() {
    Clear();
    mode_ = Caffe::mode();
    auto device = CurrentDevice(engine_);
    graph_.precision =
        asks_bfloat_ && device->has_bfloat() ? Type::kBfloat : Type::kFloat;
    LOG_IF(WARNING, asks_bfloat_ && graph_.precision == Type::kFloat)
        << "Using float32: bfloat16 needs a CPU with AVX512-BF16, or "
           "a GPU of compute capability 8.0 or later.";
    const int blobs = net_.blobs().size(), layers = net_.layers().size();
    graph_.backward = !kept_ || net_.phase() == TRAIN;
    graph_.watched.assign(blobs, !kept_);
    for (const int id : kept_.value_or(std::vector<int>()))
      graph_.watched[id] = true;
    for (const int id : net_.output_blob_indices()) graph_.watched[id] = true;
    for (int i = 0; i < layers; ++i) {
      alone_.push_back(StageAt(graph_, *device, i, i));
      joined_.push_back(StageAt(graph_, *device, i, layers - 1));
    }
    ran_.resize(layers);
    moving_.resize(blobs);
    hidden_.assign(blobs, false);
    // With its splits, a net has one writer and one reader of each value.
    std::vector<int> writer(blobs, -1);
    readers_.assign(layers, {});
    writers_.assign(layers, {});
    for (int i = 0; i < layers; ++i) {
      for (const int id : net_.bottom_ids(i)) {
        writers_[i][id] = writer[id];
        readers_[writer[id]][id] = i;
      }
      for (const int id : net_.top_ids(i)) writer[id] = i;
    }
    device_ = std::move(device);
  }

  void StartPass(int start) {
    if (!device_ || mode_ != Caffe::mode()) Build();
    // A pass that failed leaves these behind.
    device_->Discard();
    for (Tensor& tensor : moving_) tensor = {};
    taken_.assign(moving_.size(), false);
    next_ = start;
  }

  void StartForward(int start, int end) {
    StartPass(start);
    for (int i = start; i <= end; ++i) {
      if (ran_[i] && ran_[i]->first >= start && ran_[i]->last <= end)
        Forget(i, i);
    }
    CheckPassFits(net_, start, kept_ ? start : end);
    // Training keeps about one tensor for each stage, and inference the widest.
    size_t kept = 0, widest = 0, blobs = 0;
    for (int i = start; i <= end; i = joined_[i].last + 1) {
      const Stage& stage = joined_[i];
      if (net_.top_ids(stage.last).size() != 1) continue;
      const Blob<float>& top = *net_.top_vecs()[stage.last][0];
      const size_t count = top.count(), trains = graph_.trains(stage.last);
      if (stage.op) {
        widest = std::max(widest, SizeOf(graph_.precision) * count);
        kept += trains * SizeOf(graph_.precision) * count;
      } else if (count && top.data()->head() == SyncedMemory::UNINITIALIZED) {
        blobs += (1 + trains) * sizeof(float) * count;
      }
    }
    const size_t held = device_->pool.capacity();
    const size_t more = std::max(std::max(kept, widest), held) - held + blobs;
    if (more != checked_) RequireMemory(more, OnGpu());
    checked_ = more;
  }

  void StartBackward(int start) {
    REFUSE_IF(device_ && mode_ != Caffe::mode())
        << "The mode has changed since the forward pass. Run that again before "
           "the backward one.";
    StartPass(start);
  }

  bool EndLayer(bool planned, bool last, bool callbacks, bool diffs) {
    for (size_t id = 0; last && id < moving_.size(); ++id) Land(id, diffs);
    if (last || callbacks || !planned) device_->Submit();
    return planned;
  }

  /// Puts a moving tensor in its blob.
  void Land(int id, bool diff) {
    if (!moving_[id]) return;
    std::exchange(moving_[id], {}).Show(*device_, blob(id), diff);
    if (!diff) hidden_[id] = false;
  }

  void RequireVisible(int id) const {
    REFUSE_IF(hidden_[id])
        << "The net shares its memory, and has not kept blob '"
        << net_.blob_names()[id]
        << "'. Keep that blob, or start the pass at the first layer.";
  }

  /// Gets the blobs ready for Caffe's own code.
  void HandOver(int layer, bool backward) {
    for (const int id :
         backward ? net_.top_ids(layer) : net_.bottom_ids(layer)) {
      Land(id, backward);
      if (!backward) RequireVisible(id);
    }
    if (backward) return;
    for (const int id : net_.top_ids(layer)) hidden_[id] = false;
  }

  /// Reshapes the layers, and asks whether the operation takes those shapes.
  bool Covers(Stage& stage) {
    if (!stage.op) return false;
    // Reshaping runs on one thread, and a pass on one image would notice it.
    const size_t changes = ShapeChanges();
    if (stage.shaped_at != changes) Reshape(stage);
    stage.shaped_at = changes;
    return stage.filled && stage.op->Covers(stage.bottom_dims);
  }

  void Reshape(Stage& stage) {
    for (int i = stage.first; i <= stage.last; ++i) {
      const ErrorScope scope(net_.layers()[i]->layer_param());
      net_.layers()[i]->Reshape(net_.bottom_vecs()[i], net_.top_vecs()[i]);
    }
    stage.filled = true;
    const auto measure = [&](auto& ports, std::vector<Dims>& dims) {
      dims.clear();
      for (const Stage::Port& port : ports) {
        dims.push_back(DimsOf(blob(port.blob)));
        stage.filled &= dims.back().count() > 0;
      }
    };
    measure(stage.bottoms, stage.bottom_dims);
    measure(stage.tops, stage.top_dims);
  }

  void Forget(int first, int last) {
    for (int i = first; i <= last; ++i) {
      Stage* stage = ran_[i];
      if (!stage) continue;
      if (stage->op) stage->op->saved.clear();
      std::fill(&ran_[stage->first], &ran_[stage->last] + 1, nullptr);
    }
  }

  /// Before a pass that starts or stops within a stage that ran as one: leaves
  /// its layers as if each had run by itself.
  void Dissolve(int layer) {
    if (!ran_[layer] || ran_[layer] == &alone_[layer]) return;
    const Stage& stage = *ran_[layer];
    const bool replays = stage.in_place && !stage.op->saved.empty();
    Tensor x = replays ? stage.op->saved[0] : Tensor();
    Forget(stage.first, stage.last);
    for (int i = stage.first; x && i <= stage.last; ++i) {
      x = Replay(i, std::move(x));
    }
  }

  /// Runs a layer forward for the sake of its backward pass, on `x` or else on
  /// its blobs, and changes nothing.
  Tensor Replay(int layer, Tensor x) {
    Stage& stage = alone_[layer];
    stage.planned = Covers(stage) && (!x || x.dims == stage.bottom_dims[0]);
    Call call{*device_, graph_.precision, false, true, true};
    if (stage.planned) {
      for (const Stage::Port& port : stage.bottoms) {
        call.inputs.push_back(x ? x : View(port.blob, false, stage.in_place));
      }
      for (const Dims dims : stage.top_dims) call.results.push_back({dims});
      stage.op->Forward(call);
    }
    ran_[layer] = &stage;
    return stage.planned ? call.results[0].tensor : Tensor();
  }

  Tensor View(int id, bool diff, bool overwritten) const {
    Tensor view = Tensor::Of(blob(id), diff, false);
    if (overwritten) view.home = Tensor::kDoomedBlob;
    return view;
  }

  /// The data or diff of a blob, for the stage that reads it.
  Tensor Receive(int id, bool diff, bool overwritten) {
    Tensor tensor = std::exchange(moving_[id], {});
    if (!tensor && !diff) RequireVisible(id);
    if (!tensor) return View(id, diff, overwritten);
    if (graph_.watched[id] && !overwritten)
      tensor.Show(*device_, blob(id), diff);
    if (overwritten && tensor.home == Tensor::kBlob)
      tensor.home = Tensor::kDoomedBlob;
    return tensor;
  }

  /// The blob, if the value that goes on to layer `next` will be put there.
  Blob<float>* Destination(int id, int next) const {
    const bool lands = next < 0 || !alone_[next].op ||
                       (graph_.watched[id] && !alone_[next].in_place);
    return lands ? &blob(id) : nullptr;
  }

  void Send(const std::vector<Stage::Port>& ports, Call& call) {
    for (size_t k = 0; k < ports.size(); ++k) {
      if (ports[k].wanted)
        moving_[ports[k].blob] = std::move(call.results[k].tensor);
    }
  }

  void RunForward(Stage& stage) {
    Call call{*device_, graph_.precision, false, graph_.trains(stage.last)};
    call.once = kept_.has_value();
    const int overwritten = net_.top_ids(stage.first)[0];
    for (const Stage::Port& port : stage.bottoms) {
      call.inputs.push_back(
          Receive(port.blob, false, port.blob == overwritten));
    }
    for (size_t k = 0; k < stage.tops.size(); ++k) {
      const int id = stage.tops[k].blob;
      const auto reader = readers_[stage.last].find(id);
      const int next =
          reader == readers_[stage.last].end() ? -1 : reader->second;
      call.results.push_back({stage.top_dims[k], true, Destination(id, next)});
    }
    for (int i = stage.first; i <= stage.last; ++i) {
      for (const int id : net_.top_ids(i)) hidden_[id] = !graph_.watched[id];
    }
    stage.op->Forward(call);
    Send(stage.tops, call);
  }

  /// Where a blob is a split's top: the gradient of another of its tops, if the
  /// stage can add its own to that, and so spare the split a pass.
  Tensor TakeSibling(const Stage& stage, int id, int split, int end) {
    if (split < end || graph_.watched[id] || !ran_[split] ||
        !ran_[split]->planned ||
        net_.layers()[split]->type() != std::string_view("Split")) {
      return {};
    }
    for (const int other : net_.top_ids(split)) {
      Tensor& gradient = moving_[other];
      if (!graph_.watched[other] && gradient.spare() &&
          stage.op->AddsTo(gradient)) {
        taken_[other] = true;
        return std::exchange(gradient, {});
      }
    }
    return {};
  }

  void RunBackward(Stage& stage, int end) {
    Call call{*device_, graph_.precision, true};
    call.once = kept_.has_value();
    const auto require_shape = [&](int id, Dims dims) {
      REFUSE_IF(!(DimsOf(blob(id)) == dims))
          << "Blob '" << net_.blob_names()[id]
          << "' has changed its shape. Run "
          << "the forward pass again before the backward one.";
    };
    for (size_t k = 0; k < stage.tops.size(); ++k) {
      const int id = stage.tops[k].blob;
      require_shape(id, stage.top_dims[k]);
      const Stage::Port& bottom = stage.bottoms[0];
      call.inputs.push_back(
          taken_[id] ? Tensor()
                     : Receive(id, true, bottom.blob == id && bottom.wanted));
    }
    for (size_t k = 0; k < stage.bottoms.size(); ++k) {
      const auto [id, wanted] = stage.bottoms[k];
      require_shape(id, stage.bottom_dims[k]);
      int reader = stage.first;
      while (!writers_[reader].count(id)) ++reader;
      const int writer = writers_[reader][id];
      call.results.push_back(
          {stage.bottom_dims[k], wanted,
           wanted ? Destination(id, writer) : nullptr,
           wanted ? TakeSibling(stage, id, writer, end) : Tensor()});
    }
    stage.op->Backward(call);
    Send(stage.bottoms, call);
  }

  Net<float>& net_;
  Graph graph_;
  const Engine engine_ = ChosenEngine();
  const bool asks_bfloat_;
  std::optional<std::vector<int>> kept_;  // Set once memory is shared.

  Caffe::Brew mode_ = Caffe::CPU;
  std::unique_ptr<Device> device_;  // Before all that borrows from its pool.
  // For each layer: the stage of it alone, and the longest that it starts.
  std::vector<Stage> alone_, joined_;
  // For each layer, by blob: who reads its tops, and who wrote its bottoms.
  std::vector<std::map<int, int>> readers_, writers_;

  std::vector<Stage*> ran_;     // Where each layer's last forward pass was.
  std::vector<Tensor> moving_;  // For each blob: written, and not yet read.
  std::vector<bool> hidden_;    // For each blob: its data never reached it.
  std::vector<bool> taken_;  // For each blob: its diff is part of a sibling's.
  int next_ = 0;             // The first layer of this pass not yet run.
  size_t checked_ = 0;       // The last need that was found to fit.
};

}  // namespace

shared_ptr<Plan> MakePlan(Net<float>& net, Precision precision) {
  if (ChosenEngine() != Engine::kCaffe) {
    return shared_ptr<Plan>(new NetPlan(net, precision));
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

bool HasBfloat16() {
  const Engine engine = ChosenEngine();
  return engine != Engine::kCaffe && CurrentDevice(engine)->has_bfloat();
}

}  // namespace caffe::engine
