#include "caffe/io/records.hpp"

#include <cstring>
#include <fstream>

#include "caffe/util/db_lmdb.hpp"
#include "caffe/util/io.hpp"

namespace caffe {

Records::Records(const std::string& source)
    : source_(source), database_(db::GetDB("lmdb")) {
  database_->Open(source, db::READ);
  cursor_.reset(database_->NewCursor());
  for (; cursor_->valid(); cursor_->Next()) {
    values_.push_back(static_cast<db::LMDBCursor&>(*cursor_).mapped_value());
  }
  REFUSE_IF(values_.empty())
      << "The database '" << source << "' is empty. Convert the data again.";
  Datum first;
  Parse(0, &first);
  shape_ = {first.channels(), first.height(), first.width()};
  Read(0, &first);
}

void Records::Parse(size_t number, Datum* datum) const {
  const std::string_view value = values_[number];
  REFUSE_IF(!datum->ParseFromArray(value.data(), value.size()))
      << "Record " << number << " of '" << source_
      << "' is not a Datum. Convert the data again.";
  if (datum->encoded()) DecodeDatumNative(datum);
}

void Records::Read(size_t number, Datum* datum) const {
  Parse(number, datum);
  const std::vector<int> shape{datum->channels(), datum->height(),
                               datum->width()};
  const size_t values =
      std::max<size_t>(datum->data().size(), datum->float_data_size());
  REFUSE_IF(shape != shape_ ||
            *std::min_element(&shape[0], &shape[2] + 1) < 1 ||
            1.0 * shape[0] * shape[1] * shape[2] != values)
      << "Record " << number << " of '" << source_ << "' has " << values
      << " values as " << shape[0] << " x " << shape[1] << " x " << shape[2]
      << ", and the first has the shape " << shape_[0] << " x " << shape_[1]
      << " x " << shape_[2] << ". Convert the images to one size.";
  REFUSE_IF(!labels_.empty() && labels_[number] != datum->label())
      << "Record " << number << " of '" << source_ << "' has label "
      << datum->label() << ", but labels.npy there says " << labels_[number]
      << ". Convert the data again, or delete that file.";
}

const std::vector<int32_t>& Records::LoadLabels() {
  std::vector<int32_t> labels(size());
  if (std::ifstream file{source_ + "/labels.npy", std::ios::binary}) {
    // A .npy file's header ends at a line end that follows its dictionary.
    std::string header, padding;
    std::getline(std::getline(file, header, '}'), padding);
    file.read(reinterpret_cast<char*>(labels.data()), 4 * labels.size());
    REFUSE_IF(!file || file.peek() != EOF || header.find("<i4") == header.npos)
        << source_ << "/labels.npy does not hold an int32 for each of the "
        << size() << " records. Convert the data again, or delete that file.";
  } else {
    Datum datum;
    for (size_t number = 0; number < size(); ++number) {
      datum.ParseFromArray(values_[number].data(), values_[number].size());
      labels[number] = datum.label();
    }
  }
  return labels_ = std::move(labels);
}

}  // namespace caffe
