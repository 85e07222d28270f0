#include "caffe/engine/compiler.hpp"

#include <algorithm>

namespace caffe::engine {

bool TapeEntry::edited() const {
  return std::any_of(stamps.begin(), stamps.end(),
                     [](const Stamp& stamp) { return !stamp.Holds(); });
}

static Segment::TapeState StateOf(const Tape& tape, int layer) {
  const auto& entry = tape[layer];
  return {entry ? entry->record : nullptr, bool(entry),
          entry && entry->edited()};
}

bool Segment::StillFits(const Span& asked, const Segment* before,
                        const Tape& now) const {
  if (before && before->pending.empty()) before = nullptr;
  return span.key() == asked.key() && previous.get() == before &&
         std::all_of(
             shapes.begin(), shapes.end(),
             [](auto& old) { return old.first->shape() == old.second; }) &&
         std::all_of(tape.begin(), tape.end(), [&](auto& old) {
           return StateOf(now, old.first) == old.second;
         });
}

namespace {

using Ports = std::vector<Node::Port>;

/// Whether Caffe's backward pass of the layer works from a copy of its own.
bool IgnoresItsBlobs(const LayerParameter& layer) {
  const string& type = layer.type();
  return type == "BatchNorm" || type == "Pooling" ||
         ((type == "Scale" || type == "PReLU") &&
          layer.bottom(0) == layer.top(0));
}

class Compiler {
 public:
  Compiler(Graph& graph, Tape& tape, Segment& segment)
      : graph_(graph),
        net_(graph.net),
        tape_(tape),
        segment_(segment),
        span_(segment.span) {}

  void Run() {
    // So that what was pending is freed even if no instruction needs it.
    EmitterAt(span_.first).Emit("", PendingValues(), {}, [] {}).has_effects =
        true;
    const int step = span_.backward ? -1 : 1;
    segment_.last = span_.first - step;
    for (int layer = span_.first; layer != span_.end + step;
         layer = segment_.last + step) {
      const bool compiled = span_.backward ? Backward(layer) : Forward(layer);
      if (!compiled && layer == span_.first) LeaveToCaffe(layer);
      if (!compiled || span_.one_node) break;
    }
    for (int i = span_.first; i != segment_.last + step; i += step) Depend(i);
    // A later segment cannot save the sources, which this one frees.
    for (const Value& value : PendingValues()) {
      if (value) value->recompute = nullptr;
    }
    segment_.schedule.AssignMemory(PendingValues(),
                                   span_.backward && graph_.shares_memory);
  }

 private:
  bool Forward(int layer) {
    Node* node = &graph_.NodeAt(layer, span_.end);
    if (!Covers(*node) && !Covers(*(node = &graph_.NodeAt(layer, layer))))
      return false;
    Emitter e = EmitterAt(layer);
    e.trains = graph_.trains(layer);
    const auto input = segment_.pending.find(node->bottoms[0].blob);
    const bool input_stored =
        input == segment_.pending.end() || input->second.stored;
    for (const Node::Port& port : node->bottoms)
      e.inputs.push_back(Receive(port.blob));
    for (const Node::Port& port : node->tops) AddOutput(e, port);
    const auto record = RecordOf(*node, e);
    for (int i = node->first; i < node->last; ++i)
      segment_.hides[net_.top_ids(i)[0]] = true;
    // A Split's tops share their bottom's memory, so one store serves them all.
    bool stored = input_stored && IsSplit(layer);
    for (size_t k = 0; k < node->tops.size(); ++k) {
      stored = Send(e, node->tops[k], e.outputs[k], stored) && IsSplit(layer);
    }
    if (e.trains) WriteTape(e, record);
    segment_.last = node->last;
    return true;
  }

  bool Backward(int layer) {
    if (!graph_.trains(layer)) return segment_.last = layer, true;
    if (!graph_.planned(layer) || (tape_[layer] && !tape_[layer]->record))
      return false;
    const auto record = Restore(layer);
    if (!record) return false;
    const Node& node = *record->node;
    RequireShapes(node.tops, record->tops);
    RequireShapes(node.bottoms, record->bottoms);
    Emitter e = EmitterAt(node.first);
    e.backward = true;
    for (const Node::Port& port : node.tops)
      e.inputs.push_back(Receive(port.blob));
    for (const Node::Port& port : node.bottoms) AddOutput(e, port);
    Pending* sibling =
        node.bottoms[0].wanted ? Sibling(node.bottoms[0]) : nullptr;
    if (sibling) e.outputs[0].addend = sibling->value;
    record->gradient(e);
    if (sibling) sibling->value = e.outputs[0].addend;
    for (int i = node.first; i < node.last; ++i)
      segment_.hides[net_.top_ids(i)[0]] = true;
    for (size_t k = 0; k < node.bottoms.size(); ++k) {
      if (node.bottoms[k].wanted) Send(e, node.bottoms[k], e.outputs[k], false);
    }
    segment_.last = node.first;
    return true;
  }

  /// A segment of one layer, which only puts what that layer reads in its
  /// blobs.
  void LeaveToCaffe(int layer) {
    const bool backward = span_.backward;
    Emitter e = EmitterAt(layer);
    for (const int id :
         backward ? net_.top_ids(layer) : net_.bottom_ids(layer)) {
      const bool stored =
          !segment_.pending.count(id) || segment_.pending[id].stored;
      const Value value = Receive(id);
      if (!stored) e.Copy(value, View(id, backward));
      segment_.hides[id] = false;
    }
    for (const int id : backward ? net_.bottom_ids(layer) : net_.top_ids(layer))
      segment_.hides[id] = false;
    if (!backward && graph_.trains(layer)) {
      e.Emit("", {}, {}, [&entry = tape_[layer]] {
         entry = std::make_shared<TapeEntry>();
       }).has_effects = true;
    }
    segment_.planned = false;
    segment_.last = layer;
  }

  // Between nodes.

  Value View(int id, bool diff) const {
    return Value(
        new Tensor{DimsOf(graph_.blob(id)), {}, &graph_.blob(id), diff});
  }

  Value Receive(int id) {
    if (const auto pending = segment_.pending.extract(id))
      return pending.mapped().value;
    if (!segment_.hides.count(id)) segment_.reads.push_back(id);
    return View(id, span_.backward);
  }

  /// The layer that takes what leaves by this port, if the engine runs it in
  /// this pass. Otherwise -1.
  int Receiver(const Node::Port& port) {
    const int next = span_.backward ? graph_.writer(port) : graph_.reader(port);
    const bool runs = span_.backward ? next >= span_.end && graph_.trains(next)
                                     : next >= 0 && next <= span_.end;
    return runs && graph_.planned(next) ? next : -1;
  }

  void AddOutput(Emitter& e, const Node::Port& port) {
    const int next = Receiver(port);
    const bool overwritten = next >= 0 && graph_.NodeAt(next, next).in_place &&
                             (!span_.backward || graph_.wants(next, 0));
    const bool stores =
        port.wanted &&
        (next < 0 || (graph_.watched(port.blob) && !overwritten));
    Blob<float>& blob = graph_.blob(port.blob);
    e.outputs.push_back({DimsOf(blob), port.wanted, stores ? &blob : nullptr});
  }

  /// Returns whether the blob then holds the value.
  bool Send(Emitter& e, const Node::Port& port, const Emitter::Output& output,
            bool stored) {
    stored |= output.blob && output.value->blob == output.blob;
    if (output.blob && !stored)
      e.Copy(output.value, View(port.blob, span_.backward));
    stored |= bool(output.blob);
    segment_.hides[port.blob] = !stored;
    if (Receiver(port) >= 0)
      segment_.pending[port.blob] = {output.value, stored};
    return stored;
  }

  /// If the bottom comes from a Split: the finished gradient of another of its
  /// tops. An op that adds its own to that spares the Split a pass.
  Pending* Sibling(const Node::Port& bottom) {
    const int split = Receiver(bottom);
    if (split < 0 || !IsSplit(split) || graph_.watched(bottom.blob))
      return nullptr;
    const std::vector<Value> all = PendingValues();
    for (const int other : net_.top_ids(split)) {
      const auto found = segment_.pending.find(other);
      if (found == segment_.pending.end() || found->second.stored) continue;
      const Value& value = found->second.value;
      if (value && !value->blob &&
          std::count(all.begin(), all.end(), value) == 1)
        return &found->second;
    }
    return nullptr;
  }

  // From the forward pass to the backward one.

  /// Has the op emit its forward pass.
  std::shared_ptr<const Record> RecordOf(const Node& node, Emitter& e) {
    Gradient gradient = node.op->Forward(e);
    Record record{&node,
                  DimsOfAll(node.bottoms),
                  DimsOfAll(node.tops),
                  e.saved,
                  e.checkpoint,
                  gradient};
    if (!graph_.shares_memory && !e.saved.empty() &&
        !IgnoresItsBlobs(param(node.last))) {
      const auto& bottoms = net_.bottom_vecs()[node.last];
      record.editable.assign(bottoms.begin(), bottoms.end());
      for (const Value& value : e.saved) {
        if (value->blob) record.editable.push_back(value->blob);
      }
    }
    return std::make_shared<Record>(std::move(record));
  }

  void WriteTape(Emitter& e, std::shared_ptr<const Record> record) {
    segment_.records.push_back(record);
    e.Emit(record->saved.empty() ? "" : "save", record->saved, {},
           [&tape = tape_, record] {
             const auto entry = std::make_shared<TapeEntry>(TapeEntry{record});
             for (const Value& value : record->saved)
               entry->memory.push_back(value->memory);
             for (const Blob<float>* blob : record->editable)
               entry->stamps.emplace_back(*blob);
             std::fill(&tape[record->node->first],
                       &tape[record->node->last] + 1, entry);
           })
        .has_effects = true;
  }

  void ReadTape(int layer, bool consumes) {
    const auto record = tape_[layer]->record;
    EmitterAt(record->node->first)
        .Emit("", record->saved, {},
              [&tape = tape_, record, layer, consumes] {
                for (size_t i = 0; i < record->saved.size(); ++i)
                  record->saved[i]->memory = tape[layer]->memory[i];
                if (consumes)
                  std::fill(&tape[record->node->first], &tape[layer] + 1,
                            nullptr);
              })
        .has_effects = true;
  }

  /// The record for a backward pass that has reached this layer. That is the
  /// forward pass's own, unless there was none, a script has edited a blob
  /// since, or one of the passes started or stopped inside the fused node. Then
  /// the layer is replayed by itself. Null if the engine cannot run it.
  std::shared_ptr<const Record> Restore(int layer) {
    const auto entry = tape_[layer];
    const Node* node = entry ? entry->record->node : nullptr;
    if (node && node->last == layer && node->first >= span_.end &&
        !entry->edited() &&
        std::all_of(&tape_[node->first], &tape_[layer],
                    [&](auto& other) { return other == entry; })) {
      ReadTape(layer, graph_.shares_memory);
      return entry->record;
    }
    const bool has_checkpoint =
        node && node->in_place && entry->record->checkpoint;
    if (graph_.shares_memory && !has_checkpoint) {
      REFUSE_IF(!node) << "A net that shares its memory needs a forward pass "
                          "before each backward one.";
      REFUSE_IF(true)
          << "The net shares its memory, so layers '"
          << param(node->first).name() << "' to '" << param(node->last).name()
          << "' run as one. Keep the blob where a pass is to start or stop.";
    }
    if (node) RequireShapes(node->tops, entry->record->tops);
    Value x;
    int first = layer;
    if (has_checkpoint &&
        (graph_.shares_memory || IgnoresItsBlobs(param(layer)))) {
      ReadTape(layer, false);
      x = entry->record->checkpoint;
      first = node->first;
    }
    std::shared_ptr<const Record> record;
    for (int i = first; i <= layer; ++i) {
      const Node& alone = graph_.NodeAt(i, i);
      if (!Covers(alone)) return nullptr;
      Emitter e = EmitterAt(i);
      e.trains = e.replays = true;
      e.shares_memory = false;
      for (const Node::Port& port : alone.bottoms)
        e.inputs.push_back(x ? x : View(port.blob, false));
      for (const Dims dims : DimsOfAll(alone.tops)) e.outputs.push_back({dims});
      record = RecordOf(alone, e);
      x = e.outputs[0].value;
    }
    return record;
  }

  // Shapes.

  /// Reshapes the node's layers, and asks whether its op takes those shapes.
  bool Covers(const Node& node) const {
    if (!node.op) return false;
    for (int i = node.first; i <= node.last; ++i) {
      const ErrorScope scope(param(i));
      net_.layers()[i]->Reshape(net_.bottom_vecs()[i], net_.top_vecs()[i]);
    }
    const auto empty = [&](const Node::Port& port) {
      return graph_.blob(port.blob).count() == 0;
    };
    return std::none_of(node.bottoms.begin(), node.bottoms.end(), empty) &&
           std::none_of(node.tops.begin(), node.tops.end(), empty) &&
           node.op->Covers(DimsOfAll(node.bottoms));
  }

  std::vector<Dims> DimsOfAll(const Ports& ports) const {
    std::vector<Dims> dims;
    for (const Node::Port& port : ports)
      dims.push_back(DimsOf(graph_.blob(port.blob)));
    return dims;
  }

  void RequireShapes(const Ports& ports, const std::vector<Dims>& dims) const {
    for (size_t k = 0; k < ports.size(); ++k) {
      REFUSE_IF(!(DimsOf(graph_.blob(ports[k].blob)) == dims[k]))
          << "Blob '" << net_.blob_names()[ports[k].blob]
          << "' has changed its shape. Run "
          << "the forward pass again before the backward one.";
    }
  }

  /// Notes what the segment assumes about a layer.
  void Depend(int layer) {
    const auto note = [&](const Blob<float>& blob) {
      segment_.shapes.emplace_back(&blob, blob.shape());
    };
    for (const Blob<float>* blob : net_.bottom_vecs()[layer]) note(*blob);
    for (const Blob<float>* blob : net_.top_vecs()[layer]) note(*blob);
    if (span_.backward) segment_.tape[layer] = StateOf(tape_, layer);
  }

  std::vector<Value> PendingValues() const {
    std::vector<Value> values;
    for (const auto& [id, pending] : segment_.pending)
      values.push_back(pending.value);
    return values;
  }

  Emitter EmitterAt(int layer) const {
    Emitter e{segment_.schedule, graph_.device, layer, param(layer)};
    e.shares_memory = graph_.shares_memory;
    return e;
  }

  const LayerParameter& param(int layer) const {
    return net_.layers()[layer]->layer_param();
  }
  bool IsSplit(int layer) const { return param(layer).type() == "Split"; }

  Graph& graph_;
  const Net<float>& net_;
  Tape& tape_;
  Segment& segment_;
  const Span span_;
};

}  // namespace

std::shared_ptr<const Segment> Compile(
    Graph& graph, Tape& tape, Span span,
    std::shared_ptr<const Segment> previous) {
  const auto segment = std::make_shared<Segment>(Segment{span});
  if (previous && !previous->pending.empty()) {
    segment->pending = previous->pending;
    segment->previous = previous;
  }
  Compiler(graph, tape, *segment).Run();
  return segment;
}

}  // namespace caffe::engine
