#ifndef CAFFE_FORKS_PROTOTXT_HPP_
#define CAFFE_FORKS_PROTOTXT_HPP_

#include <google/protobuf/message.h>

#include <string>

namespace caffe {

/// Every net and solver file is read here. An Error names a mistake's line.
void ParsePrototxt(const std::string& name, google::protobuf::Message* proto);

}  // namespace caffe

#endif  // CAFFE_FORKS_PROTOTXT_HPP_
