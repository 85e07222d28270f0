#ifndef CAFFE_FORKS_TRANSLATE_HPP_
#define CAFFE_FORKS_TRANSLATE_HPP_

#include "caffe/proto/caffe.pb.h"

namespace caffe::forks {

/// Rewrites other forks' spellings in `net` as the layers that run them here;
/// docs/forks.md has the table. Layers keep their names and their blobs'
/// shapes. `net` is what Net::FilterNet kept of `file`. If it has a type that
/// is not known, the refusal lists all those of the file.
void Translate(const NetParameter& file, NetParameter* net);

/// Whether this Caffe runs layers of the type, translated or not.
bool IsKnownType(const std::string& type);

}  // namespace caffe::forks

#endif  // CAFFE_FORKS_TRANSLATE_HPP_
