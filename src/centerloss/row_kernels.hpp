#ifndef CENTERLOSS_ROW_KERNELS_HPP_
#define CENTERLOSS_ROW_KERNELS_HPP_

#include "caffe/forks/kernels.hpp"
#include "centerloss/classifier_kernels.hpp"
#include "centerloss/normalize_kernels.hpp"
#include "centerloss/pair_kernels.hpp"
#include "centerloss/rows.hpp"
#include "centerloss/target_kernels.hpp"

#define CENTERLOSS_ROW_KERNEL(Run, Kernel)           \
  template void Run(const Kernel<float>&, int, int); \
  template void Run(const Kernel<double>&, int, int);

/// Compiles every row kernel for one device.
#define CENTERLOSS_ROW_KERNELS(Run)           \
  CENTERLOSS_FORK_KERNELS(Run)                \
  CENTERLOSS_ROW_KERNEL(Run, NormalizeRows)   \
  CENTERLOSS_ROW_KERNEL(Run, NormalizeDiffs)  \
  CENTERLOSS_ROW_KERNEL(Run, ApplyMargin)     \
  CENTERLOSS_ROW_KERNEL(Run, MarginDiffs)     \
  CENTERLOSS_ROW_KERNEL(Run, TargetLeads)     \
  CENTERLOSS_ROW_KERNEL(Run, TargetLeadDiffs) \
  CENTERLOSS_ROW_KERNEL(Run, MinePairs)       \
  CENTERLOSS_ROW_KERNEL(Run, WeighPairs)      \
  CENTERLOSS_ROW_KERNEL(Run, PickRows)        \
  CENTERLOSS_ROW_KERNEL(Run, MapColumns)      \
  CENTERLOSS_ROW_KERNEL(Run, RankTargets)     \
  CENTERLOSS_ROW_KERNEL(Run, ProjectRows)     \
  CENTERLOSS_ROW_KERNEL(Run, AddRows)         \
  CENTERLOSS_ROW_KERNEL(Run, SquareRows)      \
  CENTERLOSS_ROW_KERNEL(Run, UpdateRows)

#endif  // CENTERLOSS_ROW_KERNELS_HPP_
