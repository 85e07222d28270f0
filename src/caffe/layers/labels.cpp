#include "caffe/layers/labels.hpp"

#include <iomanip>

#include "kernels/center_loss/rule.hpp"

namespace caffe {

template <typename Dtype>
static const char* LabelRemedy(Dtype label, int classes) {
  if (label != std::trunc(label)) {
    return "Labels are whole numbers: check that the second bottom is the "
           "label, and that nothing scales it.";
  }
  if (label < 0) return "To skip such rows, set loss_param { ignore_label }.";
  if (label == classes) {
    return "If the labels are 1-based, subtract 1 or raise num_output by 1.";
  }
  return "Raise num_output, renumber the labels or set loss_param { "
         "ignore_label }.";
}

template <typename Dtype>
int CheckLabels(const Blob<Dtype>& labels, int classes, bool has_ignore_label,
                int ignore_label) {
  const kernels::LabelSet set{classes, has_ignore_label,
                              has_ignore_label ? ignore_label : 0};
  if (labels.count() == 0) return 0;
  const Dtype* values = labels.cpu_data();
  int valid = 0;
  for (int row = 0; row < labels.count(); ++row) {
    const int label = set.ClassOf(values[row]);
    valid += label >= 0;
    REFUSE_IF(label == kernels::kBadLabel)
        << "Row " << row << " has label " << std::setprecision(9) << values[row]
        << ", but the " << classes << " classes are 0 to " << classes - 1
        << ". " << LabelRemedy(values[row], classes);
  }
  return valid;
}

template <typename Dtype>
void CheckIndices(const Blob<Dtype>& indices, int rows) {
  const kernels::LabelSet set{rows, false, 0};
  const Dtype* values = indices.cpu_data();
  for (int i = 0; i < indices.count(); ++i) {
    REFUSE_IF(set.ClassOf(values[i]) == kernels::kBadLabel)
        << "Value " << i << " is " << std::setprecision(9) << values[i]
        << ". Give whole numbers from 0 to " << rows - 1
        << ", or raise input_dim.";
  }
}

template void CheckIndices(const Blob<float>&, int);
template void CheckIndices(const Blob<double>&, int);
template int CheckLabels(const Blob<float>&, int, bool, int);
template int CheckLabels(const Blob<double>&, int, bool, int);

}  // namespace caffe
