#include "caffe/layers/margin_layer.hpp"

#include <algorithm>
#include <cmath>

#include "kernels/target_kernels.hpp"

namespace caffe {

template <typename Dtype>
double MarginLayer<Dtype>::Margin() const {
  const double margin =
      angle() && !param().has_margin() ? 0.5 : param().margin();
  if (!param().has_annealing()) return margin;
  const MarginParameter::Annealing& annealing = param().annealing();
  const double t = double(annealing.start()) + this->step().iteration;
  const double rise =
      1 - std::pow(1 + annealing.gamma() * t, annealing.power());
  return std::max<double>(std::min<double>(margin + rise, annealing.max()),
                          annealing.min());
}

template <typename Dtype>
void MarginLayer<Dtype>::LayerSetUp(const vector<Blob<Dtype>*>& bottom,
                                    const vector<Blob<Dtype>*>& top) {
  REFUSE_IF(!(param().scale() > 0 && std::isfinite(param().scale())))
      << "scale is " << param().scale() << ". Set it to what the cosines were "
      << "multiplied by, which is above 0.";
  REFUSE_IF(!(param().annealing().gamma() >= 0))
      << "gamma is " << param().annealing().gamma() << ". Set it to 0 or more.";
  REFUSE_IF(!std::isfinite(Margin()))
      << "margin is " << Margin() << ". Set it to a number, such as 0.35.";
  REFUSE_IF(angle() && (Margin() < 0 || Margin() > M_PI / 2))
      << "margin is " << Margin() << ". An ANGLE is in radians: set it between "
      << "0 and 1.57.";
}

template <typename Dtype>
void MarginLayer<Dtype>::Reshape(const vector<Blob<Dtype>*>& bottom,
                                 const vector<Blob<Dtype>*>& top) {
  rows::CheckOneLabelEach(bottom);
  slopes_.Resize(bottom[1]->count());
  top[0]->ReshapeLike(*bottom[0]);
  if (top.size() > 1) top[1]->Reshape({1});
}

template <typename Dtype>
void MarginLayer<Dtype>::Forward_cpu(const vector<Blob<Dtype>*>& bottom,
                                     const vector<Blob<Dtype>*>& top) {
  labels_ =
      rows::CheckedLabels(this->layer_param_, *bottom[1], bottom[0]->count(1));
  const Dtype margin = Margin();
  if (top.size() > 1) top[1]->mutable_cpu_data()[0] = -margin;
  rows::Copy(top[0]->count(), rows::Data(bottom[0]), rows::MutableData(top[0]));
  if (!active()) return;
  rows::Run(slopes_.size(), 1,
            kernels::ApplyMargin<Dtype>{{labels_, rows::Data(bottom[1]), 1},
                                        angle(),
                                        param().only_above_margin(),
                                        margin,
                                        param().scale(),
                                        rows::MutableData(top[0]),
                                        slopes_.mutable_data()});
}

template <typename Dtype>
void MarginLayer<Dtype>::Backward_cpu(const vector<Blob<Dtype>*>& top,
                                      const vector<bool>& propagate_down,
                                      const vector<Blob<Dtype>*>& bottom) {
  if (!propagate_down[0]) return;
  rows::Copy(top[0]->count(), rows::Diff(top[0]), rows::MutableDiff(bottom[0]));
  if (!active() || !angle()) return;
  rows::Run(slopes_.size(), 1,
            kernels::MarginDiffs<Dtype>{{labels_, rows::Data(bottom[1]), 1},
                                        slopes_.data(),
                                        rows::MutableDiff(bottom[0])});
}

INSTANTIATE_CLASS(MarginLayer);
REGISTER_LAYER_CLASS(Margin);

}  // namespace caffe
