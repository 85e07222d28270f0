#include <fstream>
#include <mutex>
#include <optional>

#include "bindings.hpp"

namespace pycaffe {
namespace {

class FileSink : public google::LogSink {
 public:
  explicit FileSink(const Path& path) : file_(path, std::ios::app) {
    REFUSE_IF(!file_) << "Cannot write the log " << path
                      << ". Make sure that its folder exists and is writable.";
  }

  void send(google::LogSeverity severity, const char*, const char* file,
            int line, const google::LogMessageTime& time, const char* message,
            size_t size) override {
    const std::lock_guard<std::mutex> lock(mutex_);
    std::string text = ToString(severity, file, line, time, message, size);
    // Iyyyymmdd becomes Immdd: glog 0.6 ignores log_year_in_prefix here.
    if (!FLAGS_log_year_in_prefix && text.find(' ') == 9) text.erase(1, 4);
    file_ << text << std::endl;
  }

 private:
  std::ofstream file_;
  std::mutex mutex_;
};

void StartLogging() {
  if (!google::IsGoogleLoggingInitialized()) google::InitGoogleLogging("caffe");
}

void InitLog(std::optional<int> level, std::optional<bool> to_stderr) {
  FLAGS_minloglevel = level.value_or(FLAGS_minloglevel);
  FLAGS_logtostderr = to_stderr.value_or(FLAGS_logtostderr);
  StartLogging();
}

void LogToFile(const std::optional<Path>& path) {
  // Never destroyed at exit, when a prefetch thread may still be logging.
  static FileSink* sink = nullptr;
  FileSink* const next = path ? new FileSink(*path) : nullptr;
  if (sink) google::RemoveLogSink(sink);
  delete std::exchange(sink, next);
  if (sink) google::AddLogSink(sink);

  StartLogging();
  for (int severity = 0; severity < google::NUM_SEVERITIES; ++severity) {
    // No second copy in /tmp.
    google::SetLogDestination(google::LogSeverity(severity), "");
  }
  FLAGS_logtostderr = !sink;
  FLAGS_stderrthreshold = sink ? google::GLOG_FATAL : google::GLOG_ERROR;
}

}  // namespace

void BindLog(py::module_& module) {
  module.def("init_log", &InitLog, py::arg("level") = py::none(),
             py::arg("stderr") = py::none());
  module.def("log", [](const string& message) { LOG(INFO) << message; });
  module.def("log_to_file", &LogToFile, py::arg("path"),
             "Appends Caffe's log to a file. None sends it to stderr again.");
}

}  // namespace pycaffe
