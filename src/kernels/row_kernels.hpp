#ifndef KERNELS_ROW_KERNELS_HPP_
#define KERNELS_ROW_KERNELS_HPP_

#include "kernels/activations.hpp"
#include "kernels/classifier_kernels.hpp"
#include "kernels/fork_kernels.hpp"
#include "kernels/normalize_kernels.hpp"
#include "kernels/pair_kernels.hpp"
#include "kernels/pixel_kernels.hpp"
#include "kernels/rows.hpp"
#include "kernels/target_kernels.hpp"

#define KERNELS_ROW_KERNEL(Run, Kernel)              \
  template void Run(const Kernel<float>&, int, int); \
  template void Run(const Kernel<double>&, int, int);

/// Compiles every row kernel for one device.
#define KERNELS_ROW_KERNELS(Run)                             \
  KERNELS_FORK_KERNELS(Run)                                  \
  template void Run(const GateRows<float>&, int, int);       \
  template void Run(const GateRows<Bfloat>&, int, int);      \
  template void Run(const LayerNormRows<Bfloat>&, int, int); \
  KERNELS_ROW_KERNEL(Run, LayerNormRows)                     \
  KERNELS_ROW_KERNEL(Run, SumParts)                          \
  KERNELS_ROW_KERNEL(Run, Activate)                          \
  KERNELS_ROW_KERNEL(Run, NormalizeRows)                     \
  KERNELS_ROW_KERNEL(Run, NormalizeDiffs)                    \
  KERNELS_ROW_KERNEL(Run, ApplyMargin)                       \
  KERNELS_ROW_KERNEL(Run, MarginDiffs)                       \
  KERNELS_ROW_KERNEL(Run, TargetLeads)                       \
  KERNELS_ROW_KERNEL(Run, TargetLeadDiffs)                   \
  KERNELS_ROW_KERNEL(Run, MinePairs)                         \
  KERNELS_ROW_KERNEL(Run, WeighPairs)                        \
  KERNELS_ROW_KERNEL(Run, PickRows)                          \
  KERNELS_ROW_KERNEL(Run, MapColumns)                        \
  KERNELS_ROW_KERNEL(Run, RankTargets)                       \
  KERNELS_ROW_KERNEL(Run, ProjectRows)                       \
  KERNELS_ROW_KERNEL(Run, AddRows)                           \
  KERNELS_ROW_KERNEL(Run, SquareRows)                        \
  KERNELS_ROW_KERNEL(Run, UpdateRows)

#endif  // KERNELS_ROW_KERNELS_HPP_
