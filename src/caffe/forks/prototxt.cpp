#include "caffe/forks/prototxt.hpp"

#include <google/protobuf/io/tokenizer.h>
#include <google/protobuf/stubs/common.h>
#include <google/protobuf/text_format.h>

#include "caffe/forks/unknown_names.hpp"
#include "caffe/io/text_files.hpp"
#include "caffe/system/error.hpp"

namespace caffe {
namespace {

/// Protobuf skips an unknown field with a warning, and stops at an error.
struct Complaints : google::protobuf::io::ErrorCollector {
  explicit Complaints(const std::string& file) : file(file) {}

#if GOOGLE_PROTOBUF_VERSION >= 4022000
  void RecordError(int line, int column, absl::string_view text) override {
    Note(line, column, std::string(text), true);
  }
  void RecordWarning(int line, int column, absl::string_view text) override {
    Note(line, column, std::string(text), false);
  }
#else
  void AddError(int line, int column, const std::string& text) override {
    Note(line, column, text, true);
  }
  void AddWarning(int line, int column, const std::string& text) override {
    Note(line, column, text, false);
  }
#endif

  void Note(int line, int column, const std::string& text, bool stops) {
    const std::string place = file + ":" + std::to_string(line + 1) + ":" +
                              std::to_string(column + 1);
    if (!stops || text.find("Unknown enumeration") != std::string::npos) {
      unknown.AddField(place, text);
    } else if (error.empty()) {
      error = place + ": " + text + " Correct the prototxt there.";
    }
  }

  std::string file, error;
  forks::UnknownNames unknown;
};

}  // namespace

void ParsePrototxt(const std::string& name, google::protobuf::Message* proto) {
  Complaints found(name);
  google::protobuf::TextFormat::Parser parser;
  parser.RecordErrorsTo(&found);
  parser.AllowUnknownField(true);
  parser.SetRecursionLimit(100);  // Caffe's own messages nest five deep.
  const bool parsed = parser.ParseFromString(ReadText(name), proto);
  if (!found.unknown.empty()) {
    // Types wait for a net otherwise, since its phase may leave them out.
    if (const auto* net = dynamic_cast<NetParameter*>(proto)) {
      found.unknown.AddTypes(*net);
    } else if (const auto* solver = dynamic_cast<SolverParameter*>(proto)) {
      found.unknown.AddTypes(solver->net_param());
    }
    throw Error(found.error + (found.error.empty() ? "" : "\n") +
                found.unknown.Message());
  }
  REFUSE_IF(!parsed) << found.error;
  REFUSE_IF(proto->ByteSizeLong() == 0)
      << name << " is empty, or holds only comments.";
}

}  // namespace caffe
