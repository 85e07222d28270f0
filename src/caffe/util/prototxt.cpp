#include "caffe/util/prototxt.hpp"

#include <google/protobuf/io/tokenizer.h>
#include <google/protobuf/stubs/common.h>
#include <google/protobuf/text_format.h>

#include "caffe/util/error.hpp"
#include "caffe/util/text_files.hpp"

namespace caffe {
namespace {

struct FirstError : google::protobuf::io::ErrorCollector {
#if GOOGLE_PROTOBUF_VERSION >= 4022000
  void RecordError(int line, int column, absl::string_view message) override {
#else
  void AddError(int line, int column, const std::string& message) override {
#endif
    if (!text.empty()) return;
    text = std::to_string(line + 1) + ":" + std::to_string(column + 1) + ": " +
           std::string(message);
  }
  std::string text;
};

}  // namespace

void ParsePrototxt(const std::string& name, google::protobuf::Message* proto) {
  FirstError error;
  google::protobuf::TextFormat::Parser parser;
  parser.RecordErrorsTo(&error);
  REFUSE_IF(!parser.ParseFromString(ReadText(name), proto))
      << name << ":" << error.text << " Correct the prototxt there.";
  REFUSE_IF(proto->ByteSizeLong() == 0)
      << name << " is empty, or holds only comments.";
}

}  // namespace caffe
