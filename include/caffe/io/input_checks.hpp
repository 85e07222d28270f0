#ifndef CAFFE_IO_INPUT_CHECKS_HPP_
#define CAFFE_IO_INPUT_CHECKS_HPP_

#include <array>
#include <string>
#include <vector>

#include "caffe/blob.hpp"
#include "caffe/proto/caffe.pb.h"
#include "caffe/util/db.hpp"

// Checks of what users hand in. Each throws an Error that says where the
// mistake is and what to change.
namespace caffe {

void CheckReadable(const std::string& name);

void CheckImageRead(const void* pixels, const std::string& name);

/// Reads the record under the cursor, which must be a whole Datum.
void ReadRecord(db::Cursor* cursor, const std::string& database, Datum* datum);

/// Channels, height and width.
using ImageSize = std::array<int, 3>;

inline ImageSize SizeOf(const Datum& datum) {
  return {datum.channels(), datum.height(), datum.width()};
}

/// For images that go into one array. `name` says which one this is.
void CheckSameSize(const std::string& name, ImageSize size, ImageSize first);

/// That an image can be cropped, centered and put in `batch`, if that is given.
template <typename Dtype>
void CheckTransformable(ImageSize size, const TransformationParameter& param,
                        const Blob<Dtype>& mean,
                        const Blob<Dtype>* batch = nullptr);

/// For a layer whose result is undefined for no values.
template <typename Dtype>
void CheckNotEmpty(const std::vector<Blob<Dtype>*>& bottom) {
  for (const Blob<Dtype>* blob : bottom) {
    REFUSE_IF(blob->count() == 0)
        << "A bottom is empty: its shape is " << blob->shape_string()
        << ". Give each axis a size of 1 or more.";
  }
}

}  // namespace caffe

#endif  // CAFFE_IO_INPUT_CHECKS_HPP_
