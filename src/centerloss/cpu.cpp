#include "centerloss/cpu.hpp"

#include <omp.h>

#include <algorithm>

#include "cpu_kernels.hpp"

namespace centerloss {
namespace {

// With fewer values than this, a thread costs more to start than it saves.
constexpr size_t kValuesPerThread = 32 << 10;
// Positions that are turned from planes to rows at a time.
constexpr int kTileRows = 256;

int PartsFor(size_t values) {
  return std::clamp<size_t>(values / kValuesPerThread, 1,
                            omp_get_max_threads());
}

template <typename Work>
void ForEachPart(int parts, Work work) {
  if (parts == 1) return work(0);
  // The whole team: for a smaller one, libgomp ends the spare threads, and the
  // next layer has to start them again.
#pragma omp parallel for schedule(static)
  for (int part = 0; part < parts; ++part) work(part);
}

// Scratch starts on a cache line of its own, which no other thread writes.
template <typename T>
T* LineStart(std::vector<T>* scratch) {
  return scratch->data() + (-uintptr_t(scratch->data()) % 64) / sizeof(T);
}

template <typename T>
T* Zeroed(std::vector<T>* scratch, size_t count) {
  scratch->assign(count + 128 / sizeof(T), 0);
  return LineStart(scratch);
}

/// Calls work(tile) on the visits [begin, end). Per-position features go
/// through a buffer, as does their gradient on its way back.
template <typename T, typename Work>
void ForEachTile(const Batch<T>& batch, const typename Cpu<T>::Visit* visits,
                 int begin, int end, T* gradient, Work work) {
  const int dim = batch.dim, inner = batch.inner;
  if (inner == 1) {
    return work(Tile<T>{visits, begin, end, batch.features, gradient, 0,
                        size_t(dim), dim});
  }
  const size_t stride = dim + 16;  // A power of two would crowd one cache set.
  const int most = std::min(kTileRows, inner);
  std::vector<T> buffer(2 * most * stride);
  T *in = buffer.data(), *out = gradient ? in + most * stride : nullptr;
  for (int row = begin, count; row < end; row += count) {
    count = std::min({most, end - row, inner - row % inner});
    const size_t at = size_t(row / inner) * dim * inner + row % inner;
    Transpose<true>(batch.features + at, inner, in, stride, dim, count);
    work(Tile<T>{visits, row, row + count, in, out, row, stride, dim});
    if (out) Transpose<false>(out, stride, gradient + at, inner, dim, count);
  }
}

}  // namespace

template <typename T>
int Cpu<T>::Plan(const Batch<T>& batch) {
  const int rows = batch.rows();
  const int most_groups = std::min(rows, rule_.labels.classes);
  groups_.Clear();
  groups_.Reserve(most_groups);
  group_sizes_.assign(most_groups, 0);
  visits_.resize(rows);
  weights_.resize(rows);
  int bad = 0;
  for (int row = 0; row < rows; ++row) {
    const int label = rule_.labels.ClassOf(batch.labels[row]);
    const int group = label < 0 ? kIgnored : groups_.Add(label);
    if (label >= 0) ++group_sizes_[group];
    bad += label == kBadLabel;
    visits_[row] = {row, label, group};
  }

  int parts = PartsFor(size_t(rows) * batch.dim);
  const int rows_per_class = rows / std::max(1, groups_.size());
  by_class_ = batch.inner == 1 && rows_per_class < 4 * parts;
  if (by_class_) {
    SortByClass();
  } else {
    parts = std::min(parts, rows_per_class);  // Their sums fit in one batch.
  }
  edges_.assign(1, 0);
  for (int part = 1; part <= parts; ++part) {
    int edge = int64_t{rows} * part / parts;
    while (by_class_ && edge > 0 && edge < rows && visits_[edge].label >= 0 &&
           visits_[edge].label == visits_[edge - 1].label) {
      ++edge;
    }
    edges_.push_back(edge);
  }
  part_sums_.resize(parts);
  return bad;
}

template <typename T>
void Cpu<T>::SortByClass() {
  if (size_t(groups_.size()) == visits_.size()) return;
  std::vector<int>& next = per_group_;
  next.resize(groups_.size());
  int next_ignored = 0;
  for (int group = 0; group < groups_.size(); ++group) {
    next[group] = next_ignored;
    next_ignored += group_sizes_[group];
  }
  unsorted_.resize(visits_.size());
  unsorted_.swap(visits_);
  for (const Visit& visit : unsorted_) {
    visits_[visit.label < 0 ? next_ignored++ : next[visit.group]++] = visit;
  }
}

template <typename T>
Totals Cpu<T>::Forward(const Batch<T>& batch, const T* centers) {
  Totals totals{};
  totals.bad = Plan(batch);
  if (totals.bad) return totals;

  std::vector<Totals> parts(edges_.size() - 1);
  ForEachPart(parts.size(), [&](int part) {
    Totals mine{};
    ForEachTile<T>(batch, visits_.data(), edges_[part], edges_[part + 1],
                   nullptr, [&](const Tile<T>& tile) {
                     mine.Add(WeighRows(tile, centers, rule_, weights_.data()));
                   });
    parts[part] = mine;
  });
  for (const Totals& part : parts) totals.Add(part);
  return totals;
}

template <typename T>
template <typename Open, typename Close>
void Cpu<T>::SumPart(int part, const Batch<T>& batch, const T* centers, T scale,
                     T* gradient, Open open, Close close) {
  ForEachTile(batch, visits_.data(), edges_[part], edges_[part + 1], gradient,
              [&](const Tile<T>& tile) {
                SumResiduals(tile, centers, weights_.data(), scale, open,
                             close);
              });
}

template <typename T>
template <typename Take>
void Cpu<T>::SumByClass(const Batch<T>& batch, const T* centers, T scale,
                        T* gradient, Take take) {
  ForEachPart(edges_.size() - 1, [&](int part) {
    T* sum = Zeroed(&part_sums_[part], batch.dim);
    const Visit* visits = visits_.data();
    const int end = edges_[part + 1];
    SumPart(
        part, batch, centers, scale, gradient, [=](int) { return sum; },
        [=](int i) {
          if (i + 1 < end && visits[i + 1].label == visits[i].label) return;
          take(visits[i], sum);
        });
  });
}

template <typename T>
void Cpu<T>::Backward(const Batch<T>& batch, const T* centers, T scale,
                      T* gradient, Stage<T>* stage) {
  const int dim = batch.dim, groups = groups_.size();
  if (by_class_) {
    const int old_slots = stage ? stage->size() : 0;
    std::vector<int>& slots = per_group_;
    slots.resize(groups);
    for (int g = 0; stage && g < groups; ++g) {
      slots[g] = stage->Count(groups_.labels()[g], group_sizes_[g]);
    }
    return SumByClass(batch, centers, scale, gradient,
                      [&](const Visit& visit, T* sum) {
                        if (!stage) return;
                        const int slot = slots[visit.group];
                        T* total = stage->sum(slot);
                        if (slot >= old_slots) std::fill_n(total, dim, T{0});
                        AddSum(sum, T{1}, dim, total);
                      });
  }

  const int parts = edges_.size() - 1;
  ForEachPart(parts, [&](int part) {
    T* sums = Zeroed(&part_sums_[part], size_t(groups) * dim);
    const Visit* visits = visits_.data();
    SumPart(
        part, batch, centers, scale, gradient,
        [=](int i) { return sums + size_t(visits[i].group) * dim; },
        [](int) {});
  });
  for (int part = 0; stage && part < parts; ++part) {
    for (int g = 0; g < groups; ++g) {
      stage->Add(groups_.labels()[g], part == 0 ? group_sizes_[g] : 0,
                 LineStart(&part_sums_[part]) + size_t(g) * dim);
    }
  }
}

template <typename T>
void Cpu<T>::BackwardAndCommit(const Batch<T>& batch, T* centers, T scale,
                               T* gradient, Stage<T>* empty) {
  if (!by_class_) {
    Backward(batch, centers, scale, gradient, empty);
    return Commit(empty, centers);
  }
  SumByClass(batch, centers, scale, gradient,
             [rule = rule_, sizes = group_sizes_.data(), dim = batch.dim,
              centers](const Visit& visit, T* sum) {
               MoveCenter(rule, sizes[visit.group], sum, dim,
                          centers + size_t(visit.label) * dim);
             });
}

template <typename T>
void Cpu<T>::Commit(Stage<T>* stage, T* centers) const {
  const int64_t slots = stage->size();
  const int parts = PartsFor(slots * stage->dim());
  ForEachPart(parts, [&](int part) {
    MoveCenters(stage, slots * part / parts, slots * (part + 1) / parts, rule_,
                centers);
  });
  stage->Clear();
}

template class Cpu<float>;
template class Cpu<double>;

}  // namespace centerloss
