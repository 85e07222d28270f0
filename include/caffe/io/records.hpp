#ifndef CAFFE_IO_RECORDS_HPP_
#define CAFFE_IO_RECORDS_HPP_

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "caffe/proto/caffe.pb.h"
#include "caffe/util/db.hpp"

namespace caffe {

/// The Datum records of an LMDB by their number, for any number of threads.
class Records {
 public:
  explicit Records(const std::string& source);

  size_t size() const { return values_.size(); }
  /// Channels, height and width. Read refuses a record that has others.
  const std::vector<int>& shape() const { return shape_; }
  void Read(size_t number, Datum* datum) const;
  /// From labels.npy in the folder, if `convert` wrote one, which spares
  /// reading every image. Read then checks each record against them.
  const std::vector<int32_t>& LoadLabels();

 private:
  void Parse(size_t number, Datum* datum) const;

  std::string source_;
  std::unique_ptr<db::DB> database_;
  std::unique_ptr<db::Cursor> cursor_;  // Keeps the values mapped.
  std::vector<std::string_view> values_;
  std::vector<int> shape_;
  std::vector<int32_t> labels_;
};

}  // namespace caffe

#endif  // CAFFE_IO_RECORDS_HPP_
