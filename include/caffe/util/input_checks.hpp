#ifndef CAFFE_UTIL_INPUT_CHECKS_HPP_
#define CAFFE_UTIL_INPUT_CHECKS_HPP_

#include <google/protobuf/message.h>

#include <string>
#include <utility>
#include <vector>

// Readers and checks of users' files. Each throws an Error that says where the
// mistake is.
namespace caffe {

void CheckReadable(const std::string& name);

void ParsePrototxt(const std::string& name, google::protobuf::Message* proto);

/// Lines of "path label". In a list of bare paths, every label is 0.
std::vector<std::pair<std::string, int>> ReadImageList(const std::string& name);

void CheckImageRead(const void* pixels, const std::string& name);

}  // namespace caffe

#endif  // CAFFE_UTIL_INPUT_CHECKS_HPP_
