#include "kernels/center_loss/cpu.hpp"

#include <omp.h>

#include <algorithm>
#include <numeric>

#include "cpu_kernels.hpp"

namespace kernels {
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

// The spare line keeps other threads' writes off the last one.
template <typename T>
T* Zeroed(Lines<T>* scratch, size_t count) {
  scratch->assign(count + 64 / sizeof(T), 0);
  return scratch->data();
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
  if (!batch.weights) {
    group_counts_.assign(group_sizes_.begin(), group_sizes_.end());
  } else {
    group_counts_.assign(most_groups, 0);
    for (const Visit& visit : visits_) {
      if (visit.label >= 0)
        group_counts_[visit.group] += batch.weights[visit.row];
    }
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
                     mine.Add(WithPolicy(rule_.distance, [&](auto policy) {
                       return WeighRows<decltype(policy)>(tile, batch.weights,
                                                          centers, rule_,
                                                          weights_.data());
                     }));
                   });
    parts[part] = mine;
  });
  for (const Totals& part : parts) totals.Add(part);
  return totals;
}

template <typename T>
void Cpu<T>::Backward(const Batch<T>& batch, const T* centers, T scale,
                      T* gradient, Stage<T>* stage) {
  const int dim = batch.dim, groups = groups_.size(), parts = edges_.size() - 1;
  const bool straight = by_class_ && stage;
  std::vector<int>& slots = per_group_;
  slots.resize(groups);
  const int old_slots = straight ? stage->size() : groups;
  if (straight) {
    stage->Count(groups_.labels().data(), group_counts_.data(), groups,
                 slots.data());
    zeros_.resize(dim);
  } else if (stage) {
    std::iota(slots.begin(), slots.end(), 0);
  } else {  // Nobody wants the sums, so they all go to one row.
    std::fill(slots.begin(), slots.end(), 0);
  }

  ForEachPart(parts, [&](int part) {
    const Sums<T> sums{
        straight ? stage->sum(0)
                 : Zeroed(&part_sums_[part], size_t(stage ? groups : 1) * dim),
        slots.data(), old_slots, zeros_.data()};
    ForEachTile(batch, visits_.data(), edges_[part], edges_[part + 1], gradient,
                [&](const Tile<T>& tile) {
                  WithPolicy(rule_.distance, [&](auto policy) {
                    SumResiduals<typename decltype(policy)::Residuals>(
                        tile, centers, weights_.data(), scale, sums);
                  });
                });
  });
  for (int part = 0; stage && !straight && part < parts; ++part) {
    for (int g = 0; g < groups; ++g) {
      stage->Add(groups_.labels()[g], part == 0 ? group_counts_[g] : 0,
                 part_sums_[part].data() + size_t(g) * dim);
    }
  }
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

}  // namespace kernels
