#ifndef CAFFE_FORKS_UNKNOWN_NAMES_HPP_
#define CAFFE_FORKS_UNKNOWN_NAMES_HPP_

#include <set>
#include <string>

#include "caffe/proto/caffe.pb.h"

namespace caffe::forks {

/// Gathers the names in a file that this Caffe lacks, for one refusal.
class UnknownNames {
 public:
  /// `complaint` is protobuf's about a field, and `place` where it first arose.
  void AddField(const std::string& place, const std::string& complaint);
  void AddTypes(const NetParameter& net);

  bool empty() const { return seen_.empty(); }
  /// A line for each name, and then what to do.
  std::string Message() const;

 private:
  std::set<std::string> seen_;
  std::string lines_;
};

}  // namespace caffe::forks

#endif  // CAFFE_FORKS_UNKNOWN_NAMES_HPP_
