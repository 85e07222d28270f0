#include "caffe/io/text_files.hpp"

#include <hdf5_hl.h>

#include <boost/algorithm/string.hpp>
#include <boost/lexical_cast.hpp>
#include <cmath>
#include <filesystem>
#include <fstream>
#include <iterator>

#include "caffe/io/hdf5_file.hpp"
#include "caffe/io/input_checks.hpp"

namespace caffe {
namespace {

constexpr char kSeparators[] = " \t,;";

/// Without the empty cells and the quotes that a spreadsheet puts around it.
string Bare(const string& cell) {
  return boost::trim_copy_if(cell, boost::is_any_of(string(kSeparators) + '"'));
}

/// The lines that are not empty, by their numbers.
std::map<int, string> ListedLines(const string& name) {
  std::istringstream text(ReadText(name));
  std::map<int, string> lines;
  int number = 1;
  for (string line; std::getline(text, line); ++number) {
    if (!(line = Bare(line)).empty()) lines[number] = line;
  }
  REFUSE_IF(lines.empty()) << name << " lists no files.";
  return lines;
}

/// The shape of one row of each top.
vector<vector<hsize_t>> RowShapes(const string& name,
                                  const LayerParameter& layer) {
  const Hdf5File file = Hdf5File::Open(name);
  vector<vector<hsize_t>> shapes;
  hsize_t rows = 0;
  for (const string& top : layer.top()) {
    int axes = 0;
    REFUSE_IF(H5LTget_dataset_ndims(file.id(), top.c_str(), &axes) < 0 || !axes)
        << name << " has no array '" << top
        << "'. Name each top after an array of the file.";
    vector<hsize_t> shape(axes);
    H5T_class_t kind = H5T_NO_CLASS;
    H5LTget_dataset_info(file.id(), top.c_str(), shape.data(), &kind, nullptr);
    REFUSE_IF(!shape[0] || (kind != H5T_FLOAT && kind != H5T_INTEGER))
        << "'" << top << "' in " << name << " holds no numbers. Store at least "
        << "one row of floats or integers.";
    REFUSE_IF(rows && shape[0] != rows)
        << "'" << top << "' in " << name << " has " << shape[0]
        << " rows, and '" << layer.top(0) << "' " << rows
        << ". The first axis counts examples.";
    rows = shape[0];
    shapes.emplace_back(shape.begin() + 1, shape.end());
  }
  return shapes;
}

}  // namespace

string ReadText(const string& name) {
  CheckReadable(name);
  std::ostringstream bytes;
  bytes << std::ifstream(name).rdbuf();
  string text = bytes.str();
  REFUSE_IF(text.find('\0') != string::npos)
      << name << " is binary or UTF-16. Give a text file, saved as UTF-8.";
  if (boost::starts_with(text, "\xEF\xBB\xBF")) text.erase(0, 3);
  text = boost::replace_all_copy(text, "\r\n", "\n");
  std::replace(text.begin(), text.end(), '\r', '\n');
  return text;
}

vector<pair<string, int>> ReadImageList(const string& name) {
  const auto lines = ListedLines(name);
  vector<pair<string, int>> images;
  bool any_label = false;
  int first_bare = 0;
  for (const auto& [number, line] : lines) {
    const size_t gap = line.find_last_of(kSeparators);
    double label;
    if (gap != string::npos &&
        boost::conversion::try_lexical_convert(Bare(line.substr(gap)), label) &&
        label == std::trunc(label) && std::abs(label) <= INT_MAX) {
      images.emplace_back(Bare(line.substr(0, gap)), label);
      any_label = true;
    } else {
      images.emplace_back(line, 0);
      if (!first_bare) first_bare = number;
    }
  }
  REFUSE_IF(any_label && first_bare)
      << name << ":" << first_bare << ": '" << lines.at(first_bare)
      << "' has no label. Write an image path, a space and a whole number.";
  return images;
}

string ImagePrefix(const string& root) {
  std::error_code ignored;
  const bool bare = std::filesystem::is_directory(root, ignored) &&
                    !boost::ends_with(root, "/");
  return bare ? root + "/" : root;
}

vector<string> ReadHdf5List(const LayerParameter& layer) {
  const string& name = layer.hdf5_data_param().source();
  REFUSE_IF(IsHdf5(name)) << name
                          << " is an HDF5 file. `source` is a text file "
                          << "with the path of one such file on each line.";
  const auto exists = [](const string& path) {
    std::error_code ignored;
    return std::filesystem::exists(path, ignored);
  };
  vector<string> files;
  vector<vector<hsize_t>> first;
  for (const auto& [number, line] : ListedLines(name)) {
    // Caffe has always taken several paths on a line.
    std::istringstream stream(line);
    vector<string> paths{std::istream_iterator<string>(stream), {}};
    if (exists(line) || paths.empty() || !exists(paths[0])) paths = {line};
    for (const string& path : paths) {
      REFUSE_IF(!exists(path))
          << name << ":" << number << ": there is no file '" << path
          << "'. A relative path starts at the working directory.";
      const auto shapes = RowShapes(path, layer);
      if (files.empty()) first = shapes;
      REFUSE_IF(shapes != first)
          << "The rows of " << path << " have another shape than those of "
          << files[0] << ". Only the number of rows may differ.";
      files.push_back(path);
    }
  }
  return files;
}

}  // namespace caffe
