// Compiles a pass through a net, one segment at a time.
//
// A segment is a run of layers that the engine computes, or one layer that
// Caffe's own code does. A pass is cut there because such a layer may give its
// tops any shape. Tensors go from one segment to the next in the pool. They are
// stored in a blob only for Caffe's code, for a script that may look, and where
// the pass stops.

#ifndef CAFFE_ENGINE_COMPILER_HPP_
#define CAFFE_ENGINE_COMPILER_HPP_

#include <map>
#include <memory>
#include <tuple>
#include <vector>

#include "caffe/engine/graph.hpp"

namespace caffe::engine {

/// What a node's forward pass, as compiled, leaves for its backward pass.
struct Record {
  const Node* node;
  std::vector<Dims> bottoms, tops;
  std::vector<Value> saved;
  Value checkpoint;
  Gradient gradient;
  /// The blobs that Caffe's backward pass would read, which a script may edit.
  std::vector<const Blob<float>*> editable;
};

/// One run of that forward pass.
struct TapeEntry {
  bool edited() const;

  std::shared_ptr<const Record>
      record;                  ///< Null if Caffe's code ran the layer.
  std::vector<Memory> memory;  ///< Of the saved tensors.
  std::vector<Stamp> stamps;   ///< Of the editable blobs.
};
/// For each layer, its last forward pass, if a backward one can follow.
using Tape = std::vector<std::shared_ptr<const TapeEntry>>;

/// What is asked of the compiler.
struct Span {
  bool backward;
  int first;              ///< The segment starts at this layer,
  int end;                ///< and the pass ends with this one.
  bool one_node = false;  ///< Callbacks are to run between the nodes.

  auto key() const { return std::tie(backward, first, end, one_node); }
};

/// A tensor that has been written, for a layer that has not yet run.
struct Pending {
  Value value;          ///< Null for a gradient that was added to a sibling's.
  bool stored = false;  ///< Its blob holds it too.
};
using Pendings = std::map<int, Pending>;  ///< By blob.

struct Segment {
  /// Whether compiling this again would give the same.
  bool StillFits(const Span& asked, const Segment* before,
                 const Tape& tape) const;

  Span span;
  int last;             ///< Its last layer, in the order of the pass.
  bool planned = true;  ///< Otherwise the schedule only prepares Caffe's blobs.
  Schedule schedule;
  Pendings pending;  ///< For the segments after it.
  std::vector<std::shared_ptr<const Record>> records;  ///< Of a forward one.

  /// The blobs that it reads, and those that it fills (false) or hides (true).
  std::vector<int> reads;
  std::map<int, bool> hides;

  // What it was compiled for.
  std::shared_ptr<const Segment> previous;  ///< Null if nothing was pending.
  std::vector<std::pair<const Blob<float>*, std::vector<int>>> shapes;
  /// Each layer's record, whether it had an entry, and whether that was edited.
  using TapeState = std::tuple<std::shared_ptr<const Record>, bool, bool>;
  std::map<int, TapeState> tape;
};

/// Reshapes the layers that it plans, and runs nothing. `previous` is the
/// segment before this one in the pass, if any. Running the result writes to
/// `tape`, or going backward reads it.
std::shared_ptr<const Segment> Compile(Graph& graph, Tape& tape, Span span,
                                       std::shared_ptr<const Segment> previous);

}  // namespace caffe::engine

#endif  // CAFFE_ENGINE_COMPILER_HPP_
