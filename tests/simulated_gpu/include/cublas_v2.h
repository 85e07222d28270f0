// The part of cuBLAS that Caffe calls, for the simulated card.

#ifndef SIMULATED_GPU_CUBLAS_V2_H_
#define SIMULATED_GPU_CUBLAS_V2_H_

#include <cuda_runtime.h>

enum cublasStatus_t {
  CUBLAS_STATUS_SUCCESS,
  CUBLAS_STATUS_NOT_INITIALIZED,
  CUBLAS_STATUS_ALLOC_FAILED,
  CUBLAS_STATUS_INVALID_VALUE,
  CUBLAS_STATUS_ARCH_MISMATCH,
  CUBLAS_STATUS_MAPPING_ERROR,
  CUBLAS_STATUS_EXECUTION_FAILED,
  CUBLAS_STATUS_INTERNAL_ERROR,
  CUBLAS_STATUS_NOT_SUPPORTED,
  CUBLAS_STATUS_LICENSE_ERROR,
};
enum cublasOperation_t { CUBLAS_OP_N, CUBLAS_OP_T };
using cublasHandle_t = struct cublasContext*;

cublasStatus_t cublasCreate(cublasHandle_t* handle);
cublasStatus_t cublasDestroy(cublasHandle_t handle);
cublasStatus_t cublasGetStream(cublasHandle_t handle, cudaStream_t* stream);
cublasStatus_t cublasSetStream(cublasHandle_t handle, cudaStream_t stream);

namespace simulated {

template <typename T>
struct Blas {
  static cublasStatus_t Gemm(cublasHandle_t, cublasOperation_t op_a,
                             cublasOperation_t op_b, int m, int n, int k,
                             const T* alpha, const T* a, int lda, const T* b,
                             int ldb, const T* beta, T* c, int ldc);
  static cublasStatus_t Gemv(cublasHandle_t, cublasOperation_t op, int m, int n,
                             const T* alpha, const T* a, int lda, const T* x,
                             int incx, const T* beta, T* y, int incy);
  static cublasStatus_t Axpy(cublasHandle_t, int n, const T* alpha, const T* x,
                             int incx, T* y, int incy);
  static cublasStatus_t Copy(cublasHandle_t, int n, const T* x, int incx, T* y,
                             int incy);
  static cublasStatus_t Scal(cublasHandle_t, int n, const T* alpha, T* x,
                             int incx);
  static cublasStatus_t Dot(cublasHandle_t, int n, const T* x, int incx,
                            const T* y, int incy, T* result);
  static cublasStatus_t Asum(cublasHandle_t, int n, const T* x, int incx,
                             T* result);
};

}  // namespace simulated

#define cublasSgemm simulated::Blas<float>::Gemm
#define cublasDgemm simulated::Blas<double>::Gemm
#define cublasSgemv simulated::Blas<float>::Gemv
#define cublasDgemv simulated::Blas<double>::Gemv
#define cublasSaxpy simulated::Blas<float>::Axpy
#define cublasDaxpy simulated::Blas<double>::Axpy
#define cublasScopy simulated::Blas<float>::Copy
#define cublasDcopy simulated::Blas<double>::Copy
#define cublasSscal simulated::Blas<float>::Scal
#define cublasDscal simulated::Blas<double>::Scal
#define cublasSdot simulated::Blas<float>::Dot
#define cublasDdot simulated::Blas<double>::Dot
#define cublasSasum simulated::Blas<float>::Asum
#define cublasDasum simulated::Blas<double>::Asum

#endif  // SIMULATED_GPU_CUBLAS_V2_H_
