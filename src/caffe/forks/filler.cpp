#include "caffe/filler.hpp"

#include "caffe/forks/filler.hpp"
#include "kernels/fork_kernels.hpp"
#include "kernels/rows.hpp"

namespace caffe::forks {
namespace {

template <typename Dtype>
class UnitBallFiller : public Filler<Dtype> {
 public:
  UnitBallFiller() : Filler<Dtype>(FillerParameter()) {}

  void Fill(Blob<Dtype>* blob) override {
    CHECK(blob->count());
    const int rows = blob->num_axes() ? blob->shape(0) : 1;
    const int dim = blob->count() / rows;
    Dtype* values = blob->mutable_cpu_data();
    caffe_rng_gaussian<Dtype>(blob->count(), 0, 1, values);
    kernels::RunRowsOnCpu(kernels::UnitRows<Dtype>{dim, 0, 0, values, values},
                          rows, dim);
  }
};

}  // namespace

template <typename Dtype>
Filler<Dtype>* NewUnitBallFiller() {
  return new UnitBallFiller<Dtype>;
}

template Filler<float>* NewUnitBallFiller();
template Filler<double>* NewUnitBallFiller();

}  // namespace caffe::forks
