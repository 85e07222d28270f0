#ifndef CAFFE_IO_TEXT_FILES_HPP_
#define CAFFE_IO_TEXT_FILES_HPP_

#include <string>
#include <utility>
#include <vector>

#include "caffe/proto/caffe.pb.h"

// Text files as people save them. An Error says where a mistake is.
namespace caffe {

/// UTF-8 text without a byte order mark, in which every line ends in "\n".
std::string ReadText(const std::string& name);

/// Lines of "path label". In a list of bare paths, every label is 0.
std::vector<std::pair<std::string, int>> ReadImageList(const std::string& name);

/// What goes before the paths of an image list: a folder gains its slash.
std::string ImagePrefix(const std::string& root);

/// The files of an HDF5Data layer, once each is known to hold its tops.
std::vector<std::string> ReadHdf5List(const LayerParameter& layer);

}  // namespace caffe

#endif  // CAFFE_IO_TEXT_FILES_HPP_
