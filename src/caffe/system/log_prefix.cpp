// Caffe's log parsers read "Immdd", and glog has since put the year first.
#include <glog/logging.h>

#include <cstdlib>

[[gnu::constructor]] static void LeaveTheYearOutOfTheLog() {
  if (!std::getenv("GLOG_log_year_in_prefix")) FLAGS_log_year_in_prefix = false;
}
