// The one pool of OpenMP threads that the kernels, oneDNN and OpenBLAS share.

#ifndef CAFFE_SYSTEM_THREADS_HPP_
#define CAFFE_SYSTEM_THREADS_HPP_

namespace caffe {

/// The cores that this process may use: its affinity, within its CPU quota.
int CpuCount();

/// Makes omp_get_max_threads() the size that this thread's teams really get.
/// oneDNN and OpenBLAS divide their work by it, and go wrong or wait for ever
/// in a smaller team. Each pass calls this, since a script may change settings.
void SettleThreads();

}  // namespace caffe

#endif  // CAFFE_SYSTEM_THREADS_HPP_
