#include "caffe/forks/permutation_layers.hpp"

#include "caffe/layers/rows.hpp"
#include "kernels/fork_kernels.hpp"

namespace caffe {

template <typename Dtype>
void PermutationLayer<Dtype>::Reshape(const vector<Blob<Dtype>*>& bottom,
                                      const vector<Blob<Dtype>*>& top) {
  REFUSE_IF(top[0] == bottom[0])
      << "It cannot run in place. Give its top another name.";
  CheckShape(*bottom[0]);
  top[0]->ReshapeLike(*bottom[0]);
}

template <typename Dtype>
void PermutationLayer<Dtype>::Forward_cpu(const vector<Blob<Dtype>*>& bottom,
                                          const vector<Blob<Dtype>*>& top) {
  if (top[0]->count() == 0) return;
  Move(*top[0], false, rows::Data(bottom[0]), rows::MutableData(top[0]));
}

template <typename Dtype>
void PermutationLayer<Dtype>::Backward_cpu(const vector<Blob<Dtype>*>& top,
                                           const vector<bool>& propagate_down,
                                           const vector<Blob<Dtype>*>& bottom) {
  if (!propagate_down[0] || top[0]->count() == 0) return;
  Reshape(bottom, top);
  Move(*top[0], true, rows::Diff(top[0]), rows::MutableDiff(bottom[0]));
}

template <typename Dtype>
void FlipLayer<Dtype>::CheckShape(const Blob<Dtype>& x) const {
  REFUSE_IF(x.num_axes() != 4)
      << "The bottom has shape " << x.shape_string()
      << ". It needs four axes: samples, channels, height and width.";
}

template <typename Dtype>
void FlipLayer<Dtype>::Move(const Blob<Dtype>& x, bool, const Dtype* from,
                            Dtype* to) const {
  const FlipParameter& param = this->layer_param_.flip_param();
  rows::Run(
      x.count(0, 3), x.width(),
      kernels::FlipLines<Dtype>{x.height(), x.width(), param.flip_height(),
                                param.flip_width(), from, to});
}

template <typename Dtype>
void ShuffleChannelLayer<Dtype>::CheckShape(const Blob<Dtype>& x) const {
  const uint32_t groups = this->layer_param_.shuffle_channel_param().group();
  REFUSE_IF(x.num_axes() < 2 || groups == 0 || x.shape(1) % groups)
      << "group is " << groups << ", but the bottom has shape "
      << x.shape_string() << ". Give a number that divides its channels.";
}

template <typename Dtype>
void ShuffleChannelLayer<Dtype>::Move(const Blob<Dtype>& x, bool back,
                                      const Dtype* from, Dtype* to) const {
  const int groups = this->layer_param_.shuffle_channel_param().group();
  const int channels = x.shape(1), area = x.count(2);
  rows::Run(x.count(0, 2), area,
            kernels::ShuffleChannels<Dtype>{
                channels, back ? channels / groups : groups, area, from, to});
}

INSTANTIATE_CLASS(PermutationLayer);
INSTANTIATE_CLASS(FlipLayer);
INSTANTIATE_CLASS(ShuffleChannelLayer);
REGISTER_LAYER_CLASS(Flip);
REGISTER_LAYER_CLASS(ShuffleChannel);

}  // namespace caffe
