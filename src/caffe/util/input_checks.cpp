#include "caffe/util/input_checks.hpp"

#include <google/protobuf/io/tokenizer.h>
#include <google/protobuf/text_format.h>
#include <unistd.h>

#include <boost/algorithm/string.hpp>
#include <boost/lexical_cast.hpp>
#include <cmath>
#include <cstring>
#include <filesystem>
#include <fstream>

#include "caffe/util/error.hpp"

namespace caffe {
namespace {

std::string ReadText(const std::string& name) {
  CheckReadable(name);
  std::ostringstream bytes;
  bytes << std::ifstream(name).rdbuf();
  std::string text = bytes.str();
  REFUSE_IF(text.find('\0') != std::string::npos)
      << name << " is binary or UTF-16. Give a text file, saved as UTF-8.";
  if (boost::starts_with(text, "\xEF\xBB\xBF")) text.erase(0, 3);
  return text;
}

struct FirstError : google::protobuf::io::ErrorCollector {
  void AddError(int line, int column, const std::string& message) override {
    if (!text.empty()) return;
    text = std::to_string(line + 1) + ":" + std::to_string(column + 1) + ": " +
           message;
  }
  std::string text;
};

}  // namespace

void CheckReadable(const std::string& name) {
  const int cause = access(name.c_str(), R_OK) != 0       ? errno
                    : std::filesystem::is_directory(name) ? EISDIR
                                                          : 0;
  REFUSE_IF(cause) << "Cannot read '" << name << "': " << std::strerror(cause)
                   << ". Check the path; a relative one starts at the working "
                   << "directory.";
}

void ParsePrototxt(const std::string& name, google::protobuf::Message* proto) {
  FirstError error;
  google::protobuf::TextFormat::Parser parser;
  parser.RecordErrorsTo(&error);
  REFUSE_IF(!parser.ParseFromString(ReadText(name), proto))
      << name << ":" << error.text << " Correct the prototxt there.";
}

std::vector<std::pair<std::string, int>> ReadImageList(
    const std::string& name) {
  std::vector<std::string> lines;
  boost::split(lines, boost::replace_all_copy(ReadText(name), "\r\n", "\n"),
               boost::is_any_of("\r\n"));
  std::vector<std::pair<std::string, int>> images;
  bool any_label = false;
  size_t first_bare = 0;
  const auto separator = boost::is_any_of(" \t,;");
  for (size_t number = 1; number <= lines.size(); ++number) {
    const std::string line = boost::trim_copy_if(lines[number - 1], separator);
    if (line.empty()) continue;
    const size_t gap = line.find_last_of(" \t,;");
    double label;
    if (gap != std::string::npos &&
        boost::conversion::try_lexical_convert(line.substr(gap + 1), label) &&
        label == std::trunc(label) && std::abs(label) <= INT_MAX) {
      images.emplace_back(boost::trim_copy_if(line.substr(0, gap), separator),
                          label);
      any_label = true;
    } else {
      images.emplace_back(line, 0);
      if (!first_bare) first_bare = number;
    }
  }
  REFUSE_IF(any_label && first_bare)
      << name << ":" << first_bare << ": '" << lines[first_bare - 1]
      << "' has no label. Write an image path, a space and a whole number.";
  REFUSE_IF(images.empty()) << name << " lists no images.";
  return images;
}

void CheckImageRead(const void* pixels, const std::string& name) {
  REFUSE_IF(!pixels) << "Cannot read the image '" << name << "'. Check it and "
                     << "root_folder, or take it out of the list.";
}

}  // namespace caffe
