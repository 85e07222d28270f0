#ifndef CAFFE_FORKS_FILLER_HPP_
#define CAFFE_FORKS_FILLER_HPP_

namespace caffe {

template <typename Dtype>
class Filler;

namespace forks {

/// "gaussian_unitball": each row has length 1 and a random direction.
template <typename Dtype>
Filler<Dtype>* NewUnitBallFiller();

}  // namespace forks
}  // namespace caffe

#endif  // CAFFE_FORKS_FILLER_HPP_
