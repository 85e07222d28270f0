// What a test can set and read on the simulated card. See docs/gpu.md.

#ifndef SIMULATED_GPU_H_
#define SIMULATED_GPU_H_

extern "C" {

/// Changes one of card.hpp's Settings, and returns its old value.
double simulated_gpu_set(const char* name, double value);

/// Reads one of card.hpp's Counts.
double simulated_gpu_count(const char* name);

/// Zeroes the counts of work, and lowers the peak to the memory now in use.
void simulated_gpu_reset_counts();
}

#endif  // SIMULATED_GPU_H_
