#include <fstream>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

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

/// Where the log goes. Sinks are never destroyed at exit, when a prefetch
/// thread may still be logging.
struct Route {
  FileSink* sink = nullptr;
  bool glogs_files = true;  // Those in /tmp.
  bool to_stderr = false;
  int stderr_threshold = 0, level = 0;
};
Route route;
std::vector<Route> outer_routes;

void UseSink(FileSink* sink) {
  if (route.sink) google::RemoveLogSink(route.sink);
  delete std::exchange(route.sink, sink);
  if (sink) google::AddLogSink(sink);
}

void LogOnlyTo(FileSink* sink) {
  UseSink(sink);
  StartLogging();
  for (int severity = 0; severity < google::NUM_SEVERITIES; ++severity) {
    google::SetLogDestination(google::LogSeverity(severity), "");
  }
  route.glogs_files = false;
  FLAGS_logtostderr = !sink;
  FLAGS_stderrthreshold = sink ? google::GLOG_FATAL : google::GLOG_ERROR;
}

void LogToFile(const std::optional<Path>& path) {
  LogOnlyTo(path ? new FileSink(*path) : nullptr);
}

void PushLog(const Path& path) {
  FileSink* const sink = new FileSink(path);
  if (route.sink) google::RemoveLogSink(route.sink);
  const bool started = google::IsGoogleLoggingInitialized();
  outer_routes.push_back({std::exchange(route.sink, nullptr),
                          started && route.glogs_files,
                          FLAGS_logtostderr || !started, FLAGS_stderrthreshold,
                          FLAGS_minloglevel});
  LogOnlyTo(sink);
}

void PopLog() {
  CHECK(!outer_routes.empty());
  const Route outer = outer_routes.back();
  outer_routes.pop_back();
  if (outer.glogs_files) {  // Only a new start brings them back.
    google::ShutdownGoogleLogging();
    StartLogging();
  }
  UseSink(outer.sink);
  route = outer;
  FLAGS_logtostderr = outer.to_stderr;
  FLAGS_stderrthreshold = outer.stderr_threshold;
  FLAGS_minloglevel = outer.level;
}

}  // namespace

void BindLog(py::module_& module) {
  module.def("init_log", &InitLog, py::arg("level") = py::none(),
             py::arg("stderr") = py::none());
  module.def("log", [](const string& message) { LOG(INFO) << message; });
  module.def("log_to_file", &LogToFile, py::arg("path"),
             "Appends Caffe's log to a file. None sends it to stderr again.");
  module.def("_push_log", &PushLog);
  module.def("_pop_log", &PopLog);
}

}  // namespace pycaffe
