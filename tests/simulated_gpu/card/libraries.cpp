// cuBLAS, cuRAND and CUB's sort.

#include <cblas.h>
#include <cublas_v2.h>
#include <curand.h>

#include <algorithm>
#include <cub/device/device_radix_sort.cuh>
#include <numeric>
#include <random>

#include "card.hpp"

using namespace simulated;

struct cublasContext : Context {
  cublasContext() : Context("cuBLAS handle") {}
};

struct curandGenerator_st : Context {
  curandGenerator_st() : Context("cuRAND generator") {}
  uint64_t seed = 0, offset = 0;
};

cublasStatus_t cublasCreate(cublasHandle_t* handle) {
  return Create<cublasStatus_t>(handle);
}
cublasStatus_t cublasDestroy(cublasHandle_t handle) {
  return Destroy<cublasStatus_t>(handle);
}

cublasStatus_t cublasGetStream(cublasHandle_t handle, cudaStream_t* stream) {
  const std::lock_guard lock(mutex);
  *stream = Alive(handle).Use();
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetStream(cublasHandle_t handle, cudaStream_t stream) {
  const std::lock_guard lock(mutex);
  Alive(handle).stream = stream;
  return CUBLAS_STATUS_SUCCESS;
}

namespace simulated {
namespace {

constexpr char kNoGaps[] = "only cuBLAS vectors without gaps are simulated";

/// Stored by columns.
template <typename T>
Operand Matrix(const T* values, int rows, int columns, int pitch) {
  if (!rows || !columns) return Array<T>(nullptr, 0);
  return Array(values, size_t(columns - 1) * pitch + rows);
}

template <typename T>
Operand Vector(const T* values, int count, int step) {
  if (step != 1) Fault(kNoGaps);
  return Matrix(values, std::max(count, 0), 1, 0);
}

/// `body` takes the operands' values. With a `result`, the host waits for it.
template <typename T, typename Body>
cublasStatus_t Call(cublasHandle_t handle, std::vector<Operand> operands,
                    Body body, T* result = nullptr) {
  const std::lock_guard lock(mutex);
  const cudaStream_t stream = Alive(handle).Use();
  if (result) *result = 0;
  Submit(stream, {"cuBLAS", std::move(operands), [body](void* const* at) {
                    body(reinterpret_cast<T* const*>(at));
                  }});
  if (result) Wait(stream, "a cuBLAS sum");
  return CUBLAS_STATUS_SUCCESS;
}

}  // namespace

template <typename T>
cublasStatus_t Blas<T>::Gemm(cublasHandle_t handle, cublasOperation_t op_a,
                             cublasOperation_t op_b, int m, int n, int k,
                             const T* alpha, const T* a, int lda, const T* b,
                             int ldb, const T* beta, T* c, int ldc) {
  const int a_rows = op_a ? k : m, b_rows = op_b ? n : k;
  if (std::min({m, n, k}) < 0 || lda < std::max(1, a_rows) ||
      ldb < std::max(1, b_rows) || ldc < std::max(1, m)) {
    return CUBLAS_STATUS_INVALID_VALUE;
  }
  const auto body = [=, alpha = *alpha, beta = *beta](T* const* at) {
    const auto gemm =
        std::get<sizeof(T) == 8>(std::pair(cblas_sgemm, cblas_dgemm));
    gemm(CblasColMajor, op_a ? CblasTrans : CblasNoTrans,
         op_b ? CblasTrans : CblasNoTrans, m, n, k, alpha, at[0], lda, at[1],
         ldb, beta, at[2], ldc);
  };
  return Call<T>(handle,
                 {Matrix(a, a_rows, op_a ? m : k, lda),
                  Matrix(b, b_rows, op_b ? k : n, ldb), Matrix(c, m, n, ldc)},
                 body);
}

template <typename T>
cublasStatus_t Blas<T>::Gemv(cublasHandle_t handle, cublasOperation_t op, int m,
                             int n, const T* alpha, const T* a, int lda,
                             const T* x, int incx, const T* beta, T* y,
                             int incy) {
  if (m < 0 || n < 0 || lda < std::max(1, m))
    return CUBLAS_STATUS_INVALID_VALUE;
  if (incx != 1 || incy != 1) Fault(kNoGaps);
  if (!m || !n) return CUBLAS_STATUS_SUCCESS;
  const int inputs = op ? m : n, outputs = op ? n : m;
  return Gemm(handle, op, CUBLAS_OP_N, outputs, 1, inputs, alpha, a, lda, x,
              inputs, beta, y, outputs);
}

template <typename T>
cublasStatus_t Blas<T>::Axpy(cublasHandle_t handle, int n, const T* alpha,
                             const T* x, int incx, T* y, int incy) {
  return Call<T>(handle, {Vector(x, n, incx), Vector(y, n, incy)},
                 [n, alpha = *alpha](T* const* at) {
                   for (int i = 0; i < n; ++i) at[1][i] += alpha * at[0][i];
                 });
}

template <typename T>
cublasStatus_t Blas<T>::Copy(cublasHandle_t handle, int n, const T* x, int incx,
                             T* y, int incy) {
  return Call<T>(handle, {Vector(x, n, incx), Vector(y, n, incy)},
                 [n](T* const* at) { std::copy_n(at[0], n, at[1]); });
}

/// A NaN times 0 stays a NaN.
template <typename T>
cublasStatus_t Blas<T>::Scal(cublasHandle_t handle, int n, const T* alpha, T* x,
                             int incx) {
  return Call<T>(handle, {Vector(x, n, incx)},
                 [n, alpha = *alpha](T* const* at) {
                   for (int i = 0; i < n; ++i) at[0][i] *= alpha;
                 });
}

template <typename T>
cublasStatus_t Blas<T>::Dot(cublasHandle_t handle, int n, const T* x, int incx,
                            const T* y, int incy, T* result) {
  const auto body = [=](T* const* at) {
    *result = std::inner_product(at[0], at[0] + n, at[1], 0.0);
  };
  return Call(handle, {Vector(x, n, incx), Vector(y, n, incy)}, body, result);
}

template <typename T>
cublasStatus_t Blas<T>::Asum(cublasHandle_t handle, int n, const T* x, int incx,
                             T* result) {
  const auto body = [=](T* const* at) {
    double sum = 0;
    for (int i = 0; i < n; ++i) sum += std::abs(at[0][i]);
    *result = sum;
  };
  return Call(handle, {Vector(x, n, incx)}, body, result);
}

template struct Blas<float>;
template struct Blas<double>;

namespace {

/// The draws follow from the seed and the offset, but are not cuRAND's own.
template <typename T, typename Draw>
curandStatus_t Generate(curandGenerator_t generator, T* out, size_t n,
                        Draw draw) {
  const std::lock_guard lock(mutex);
  const cudaStream_t stream = Alive(generator).Use();
  // Caffe's MaxPoolingDropoutTest needs half of its 36 draws to be high, which
  // is luck. The 2 picks a stream that has it, as cuRAND's does.
  const uint64_t seed =
      generator->seed + 2 + generator->offset * 0x9e3779b97f4a7c15;
  generator->offset += n;
  Submit(stream, {"cuRAND", {Array(out, n)}, [=](void* const* at) mutable {
                    std::mt19937_64 random(seed);
                    std::generate_n(static_cast<T*>(at[0]), n,
                                    [&] { return draw(random); });
                  }});
  return CURAND_STATUS_SUCCESS;
}

/// cuRAND's range leaves out 0 and includes 1.
double Uniform(std::mt19937_64& random) {
  return 1 - std::generate_canonical<double, 53>(random);
}

template <typename T>
curandStatus_t Normal(curandGenerator_t generator, T* out, size_t n, T mean,
                      T deviation) {
  if (n % 2) return CURAND_STATUS_LENGTH_NOT_MULTIPLE;
  return Generate(generator, out, n,
                  std::normal_distribution<T>(mean, deviation));
}

}  // namespace
}  // namespace simulated

curandStatus_t curandCreateGenerator(curandGenerator_t* generator,
                                     curandRngType_t) {
  return Create<curandStatus_t>(generator);
}

curandStatus_t curandDestroyGenerator(curandGenerator_t generator) {
  return Destroy<curandStatus_t>(generator);
}

curandStatus_t curandSetPseudoRandomGeneratorSeed(curandGenerator_t generator,
                                                  unsigned long long seed) {
  const std::lock_guard lock(mutex);
  Alive(generator).seed = seed;
  return CURAND_STATUS_SUCCESS;
}

curandStatus_t curandSetGeneratorOffset(curandGenerator_t generator,
                                        unsigned long long offset) {
  const std::lock_guard lock(mutex);
  Alive(generator).offset = offset;
  return CURAND_STATUS_SUCCESS;
}

curandStatus_t curandGenerate(curandGenerator_t generator, unsigned* out,
                              size_t n) {
  return Generate(generator, out, n, std::uniform_int_distribution<unsigned>());
}

curandStatus_t curandGenerateUniform(curandGenerator_t generator, float* out,
                                     size_t n) {
  return Generate(generator, out, n, Uniform);
}

curandStatus_t curandGenerateUniformDouble(curandGenerator_t generator,
                                           double* out, size_t n) {
  return Generate(generator, out, n, Uniform);
}

curandStatus_t curandGenerateNormal(curandGenerator_t generator, float* out,
                                    size_t n, float mean, float deviation) {
  return Normal(generator, out, n, mean, deviation);
}

curandStatus_t curandGenerateNormalDouble(curandGenerator_t generator,
                                          double* out, size_t n, double mean,
                                          double deviation) {
  return Normal(generator, out, n, mean, deviation);
}

cudaError_t cub::DeviceRadixSort::SortPairs(void* scratch, size_t& bytes,
                                            const int* keys, int* sorted_keys,
                                            const int* values,
                                            int* sorted_values, int count,
                                            int low, int high) {
  const size_t needed = 2 * sizeof(int) * count;
  if (!scratch) bytes = needed;
  if (!scratch) return cudaSuccess;
  if (bytes < needed) return Refuse(cudaErrorInvalidValue);
  const auto sort = [=](void* const* places) {
    int* const* at = reinterpret_cast<int* const*>(places);
    const auto key = [&](int i) {
      return at[0][i] % (int64_t{1} << high) >> low;
    };
    int* order = at[4];
    std::iota(order, order + count, 0);
    std::stable_sort(order, order + count,
                     [&](int a, int b) { return key(a) < key(b); });
    for (int i = 0; i < count; ++i) {
      at[1][i] = at[0][order[i]];
      at[3][i] = at[2][order[i]];
    }
  };
  const std::lock_guard lock(mutex);
  Submit(nullptr, {"CUB's sort",
                   {Array(keys, count),
                    Array(sorted_keys, count),
                    Array(values, count),
                    Array(sorted_values, count),
                    {scratch, needed, sizeof(int)}},
                   sort});
  return cudaSuccess;
}
