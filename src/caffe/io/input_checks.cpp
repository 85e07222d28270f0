#include "caffe/io/input_checks.hpp"

#include <unistd.h>

#include <cstring>
#include <filesystem>

namespace caffe {

static string SizeText(ImageSize size) {
  return std::to_string(size[0]) + " x " + std::to_string(size[1]) + " x " +
         std::to_string(size[2]);
}

void CheckReadable(const string& name) {
  const int cause = access(name.c_str(), R_OK) != 0       ? errno
                    : std::filesystem::is_directory(name) ? EISDIR
                                                          : 0;
  REFUSE_IF(cause) << "Cannot read '" << name << "': " << std::strerror(cause)
                   << ". Check the path; a relative one starts at the working "
                   << "directory.";
}

void CheckImageRead(const void* pixels, const string& name) {
  REFUSE_IF(!pixels) << "Cannot read the image '" << name << "'. Check it and "
                     << "root_folder, or take it out of the list.";
}

void ReadRecord(db::Cursor* cursor, const string& database, Datum* datum) {
  REFUSE_IF(!cursor->valid())
      << "The database '" << database << "' is empty. Convert the data again.";
  const bool parsed = datum->ParseFromString(cursor->value());
  const ImageSize size = SizeOf(*datum);
  const double needed =
      datum->encoded() ? 1. : 1. * size[0] * size[1] * size[2];
  const size_t held =
      datum->data().empty() ? datum->float_data_size() : datum->data().size();
  REFUSE_IF(!parsed || needed < 1 || held < needed)
      << "Record '" << cursor->key() << "' of '" << database << "' is not a "
      << "Datum with channels x height x width values. Write the database with "
      << "convert_imageset or caffe.io.array_to_datum.";
}

void CheckSameSize(const string& name, ImageSize size, ImageSize first) {
  REFUSE_IF(size != first)
      << name << " is " << SizeText(size) << " (channels x height x width), "
      << "but the first is " << SizeText(first) << ". "
      << (size[0] != first[0]
              ? "Convert all in colour or all with -gray; for encoded images, "
                "transform_param has force_color and force_gray."
              : "Resize them: convert_imageset has -resize_height and "
                "-resize_width, and ImageData new_height and new_width.");
}

template <typename Dtype>
void CheckTransformable(ImageSize size, const TransformationParameter& param,
                        const Blob<Dtype>& mean, const Blob<Dtype>* batch) {
  const auto size_of = [](const Blob<Dtype>& blob) {
    return ImageSize{blob.channels(), blob.height(), blob.width()};
  };
  const int crop = param.crop_size();
  REFUSE_IF(crop > std::min(size[1], size[2]))
      << "An image is " << SizeText(size) << ", too small for crop_size "
      << crop << ". Resize the images or lower crop_size.";
  if (batch) {
    CheckSameSize("An image of the batch",
                  crop ? ImageSize{size[0], crop, crop} : size,
                  size_of(*batch));
    REFUSE_IF(param.has_mean_file() && size != size_of(mean))
        << "An image is " << SizeText(size) << ", but the mean in "
        << param.mean_file() << " is " << SizeText(size_of(mean))
        << ". Run compute_image_mean on these images, or use mean_value.";
  }
}

template void CheckTransformable(ImageSize, const TransformationParameter&,
                                 const Blob<float>&, const Blob<float>*);
template void CheckTransformable(ImageSize, const TransformationParameter&,
                                 const Blob<double>&, const Blob<double>*);

}  // namespace caffe
