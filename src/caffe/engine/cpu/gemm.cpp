#include "caffe/engine/cpu/gemm.hpp"

#include <omp.h>

#include <cstring>
#include <utility>
#include <vector>

#include "caffe/engine/cpu/cpu_device.hpp"
#include "caffe/engine/cpu/onednn.hpp"
#include "caffe/engine/cpu/vector_kernels.hpp"
#include "caffe/system/host_memory.hpp"
#include "kernels/shares.hpp"

namespace caffe::engine {

using kernels::ForEachShare, kernels::InShares;

namespace {

constexpr int kWidth = Panels::kWidth;

/// The length of even pieces that are at most about `most` long.
int64_t Piece(int64_t length, int64_t most, int unit = 1) {
  if (length <= most) return most;
  return CeilDiv(CeilDiv(length, unit), CeilDiv(length, most)) * unit;
}

/// A part of a product's result.
struct Block {
  int64_t row, rows, column, columns;

  Matrix Of(const Matrix& c) const {
    return c.Rows(row, rows).Columns(column, columns);
  }
};

/// Calls body on a block of c for each thread. Blocks are small and near
/// square, since each reads its rows of one factor and its panels of the other.
template <typename Body>
void InBlocks(const Matrix& c, int64_t depth, const Body& body) {
  const int threads = omp_get_max_threads();
  if (threads == 1 || c.rows * c.columns * depth < kWorthProducts) {
    return body(Block{0, c.rows, 0, c.columns});
  }
  const auto cut = [&](int across) {
    return Block{0, CeilDiv(c.rows, threads / across), 0,
                 CeilDiv(CeilDiv(c.columns, kWidth), across) * kWidth};
  };
  const auto cost = [&](Block block) {
    constexpr int kReading = 16;
    return (block.rows + kReading) *
           (std::min(block.columns, c.columns) + kReading);
  };
  Block best = cut(1);
  for (int across = 2; across <= threads; ++across) {
    if (cost(cut(across)) < cost(best)) best = cut(across);
  }
  const int across = CeilDiv(c.columns, best.columns);
  ForEachShare(across * CeilDiv(c.rows, best.rows), [&](int i) {
    body(Block{i / across * best.rows, best.rows, i % across * best.columns,
               best.columns});
  });
}

Panels PackInto(Scratch& scratch, const Matrix& from) {
  Panels panels{nullptr, from.rows, from.columns, from.type};
  panels.words = scratch.Array(panels.bytes());
  Kernels().pack(from, panels);
  return panels;
}

/// Rows of bfloats that end within a word are copied, to end with a zero.
Matrix InWholeWords(const Matrix& a) {
  if (a.type == Type::kFloat || a.columns % 2 == 0) return a;
  thread_local std::vector<Bfloat> copy;
  copy.assign(a.rows * (a.columns + 1), Bfloat());
  for (int64_t i = 0; i < a.rows; ++i) {
    std::memcpy(&copy[i * (a.columns + 1)], a.Rows(i, 1).values,
                sizeof(Bfloat) * a.columns);
  }
  return {copy.data(), a.rows, a.columns + 1, a.columns + 1, a.type};
}

/// Deals out what follows a matrix's rows in memory, to fetch it over `calls`.
class Follower {
 public:
  Follower(const Matrix& m, int64_t calls)
      : start_(reinterpret_cast<uintptr_t>(m.values)),
        piece_(m.rows * m.pitch * SizeOf(m.type)) {
    start_ += piece_;
    if (calls > 1) piece_ = CeilDiv(piece_, calls);
  }

  Ahead Next() { return {std::exchange(start_, start_ + piece_), piece_}; }

 private:
  uintptr_t start_;
  int64_t piece_;
};

/// On this thread. A block of a's rows stays in the cache while b streams by,
/// and the next block arrives meanwhile.
void MultiplyRows(const Matrix& a, const Panels& b, const Matrix& c,
                  const Finish& finish) {
  constexpr int kRows = 96;
  // A few rows go through b as fast as memory gives it, and so use both streams
  // to fetch it, in pieces that fit the first cache.
  const bool few = c.rows < 24;
  const int64_t rows = Piece(c.rows, kRows, 6),
                step = Piece(b.depth(), few ? 128 : 512);
  alignas(64) float partial[kRows * kWidth];
  for (int64_t row = 0; row < c.rows; row += rows) {
    Follower more(
        a.Rows(row, rows),
        few ? 1 : CeilDiv(c.columns, kWidth) * CeilDiv(b.depth(), step));
    const Matrix block = InWholeWords(a.Rows(row, rows));
    for (int64_t column = 0; column < c.columns; column += kWidth) {
      const Panels panel = b.Columns(column);
      const Matrix out = c.Rows(row, rows).Columns(column, kWidth);
      for (int64_t k = 0; k < b.depth(); k += step) {
        const Matrix words = panel.Words().Rows(k, step);
        const bool last = k + step >= b.depth();
        Follower panels(words, few ? 2 : 1);
        Ahead next = panels.Next();
        if (last && column + kWidth >= c.columns && row + rows < c.rows) {
          next.start = reinterpret_cast<uintptr_t>(b.words);
        }
        Kernels().multiply(
            {b.type,
             At(block.values, Type::kFloat, k),
             block.pitch * int64_t(SizeOf(a.type)),
             sizeof(float),
             words,
             {last ? out.values : partial, out.rows, out.columns,
              last ? out.pitch : kWidth, last ? out.type : Type::kFloat},
             last ? finish : Finish(),
             k ? partial : finish.From(column).bias,
             k ? kWidth : 0,
             {next, few ? panels.Next() : more.Next()}});
      }
    }
  }
}

/// On this thread: c = a' b, for some rows of both, while the next arrive.
void MultiplyColumns(const Matrix& a, const Matrix& b, const Matrix& c,
                     bool adds) {
  // Floats are read where they lie, unless b's rows are far apart or ragged.
  const bool packs_a = a.type != Type::kFloat;
  const bool packs_b = packs_a || b.pitch > kWidth || b.columns % Panels::kLine;
  thread_local Scratch scratch[2];
  const Panels left = packs_a ? PackInto(scratch[0], a) : Panels();
  const int64_t calls = CeilDiv(c.rows, kWidth) * CeilDiv(c.columns, kWidth);
  Follower more_a(a, calls), more_b(b, calls);
  for (int64_t column = 0; column < c.columns; column += kWidth) {
    const Matrix strip = b.Columns(column, kWidth);
    const Matrix right = packs_b ? PackInto(scratch[1], strip).Words() : strip;
    for (int64_t row = 0; row < c.rows; row += kWidth) {
      const Matrix words =
          packs_a ? left.Columns(row).Words() : a.Columns(row, kWidth);
      Kernels().multiply({b.type,
                          words.values,
                          sizeof(float),
                          words.pitch * int64_t{sizeof(float)},
                          right,
                          c.Rows(row, kWidth).Columns(column, kWidth),
                          {nullptr, adds},
                          nullptr,
                          0,
                          {more_a.Next(), more_b.Next()}});
    }
  }
}

/// Packs one panel, from the floats of its transpose.
void PackTransposed(Matrix rows, const Panels& panel) {
  const int64_t depth = panel.depth();
  if (panel.type == Type::kBfloat) {
    thread_local std::vector<Bfloat> copy;
    copy.resize(rows.rows * 2 * depth);
    for (int64_t i = 0; i < rows.rows; ++i) {
      copy[(i + 1) * 2 * depth - 1] = Bfloat();
      RoundFloats(rows.columns,
                  static_cast<const float*>(rows.Rows(i, 1).values),
                  &copy[i * 2 * depth]);
    }
    rows = {copy.data(), rows.rows, depth, depth};
  }
  if (panel.columns < panel.padded())
    std::memset(panel.words, 0, panel.bytes());
  TransposeFloats(rows.rows, depth, static_cast<const float*>(rows.values),
                  rows.pitch, panel.words, panel.padded());
}

}  // namespace

const VectorKernels& Kernels() {
#ifdef __x86_64__
  static const VectorKernels& widest =
      CpuHas(dnnl::cpu_isa::avx512_core) ? kAvx512Kernels
      : CpuHas(dnnl::cpu_isa::avx2)      ? kAvx2Kernels
                                         : kPlainKernels;
  return widest;
#else
  return kPlainKernels;
#endif
}

void Pack(const Matrix& from, const Panels& to) {
  const int64_t work = Panels::kLine * to.rows * to.columns;
  InShares(to.columns, kWidth, work, [&](int64_t first, int64_t count) {
    const Matrix own = from.Columns(first, count);
    if (!from.transposed) return Kernels().pack(own, to.Columns(first, count));
    for (int64_t column = 0; column < own.columns; column += kWidth) {
      PackTransposed(own.Columns(column, kWidth).t(),
                     to.Columns(first + column));
    }
  });
}

void Multiply(const Matrix& a, const Panels& b, const Matrix& c,
              const Finish& finish) {
  InBlocks(c, b.rows, [&](Block own) {
    MultiplyRows(a.Rows(own.row, own.rows), b.Columns(own.column, own.columns),
                 own.Of(c), finish.From(own.column));
  });
}

void SumOverRows(const Matrix& a, const Matrix& b, const Matrix& c, bool adds) {
  const int64_t step = Piece(a.rows, 128 * sizeof(float) / SizeOf(a.type), 2);
  InBlocks(c, a.rows, [&](Block own) {
    for (int64_t k = 0; k < a.rows; k += step) {
      MultiplyColumns(a.Rows(k, step).Columns(own.row, own.rows),
                      b.Rows(k, step).Columns(own.column, own.columns),
                      own.Of(c), adds || k);
    }
  });
}

}  // namespace caffe::engine
