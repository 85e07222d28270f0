#ifndef CAFFE_SYSTEM_ERROR_HPP_
#define CAFFE_SYSTEM_ERROR_HPP_

#include <glog/logging.h>

#include <exception>
#include <sstream>
#include <stdexcept>
#include <string>
#include <type_traits>

namespace caffe {

class LayerParameter;

/// What every failed check throws. Python sees it as caffe.Error.
class Error : public std::invalid_argument {
 public:
  using std::invalid_argument::invalid_argument;
  /// An error that names the layer of the current ErrorScope, if there is one.
  static Error InScope(const std::string& message);
};

/// Training has diverged, and the step changed nothing. Python sees it as
/// caffe.Diverged.
class Diverged : public Error {
 public:
  /// `symptom` is such as "The loss is nan".
  explicit Diverged(const std::string& symptom);
};

/// While it lives, errors on this thread name the layer.
class ErrorScope {
 public:
  explicit ErrorScope(const LayerParameter& layer);
  ~ErrorScope();
  ErrorScope(const ErrorScope&) = delete;

 private:
  const LayerParameter* outer_;
};

/// Collects a message, and throws it at the end of the statement.
class Failure {
 public:
  Failure() = default;
  Failure(const char* file, int line);
  /// `check` is glog's CheckOpString, whose name and form differ by version.
  template <typename Check>
  [[gnu::cold, gnu::noinline]] Failure(const char* file, int line,
                                       const Check& check)
      : Failure(file, line) {
    message_ << "Check failed: " << *check.str_ << " ";
    // glog 0.6 leaves it to the abort.
    if constexpr (std::is_pointer_v<decltype(check.str_)>) delete check.str_;
  }
  [[noreturn]] ~Failure() noexcept(false);
  std::ostream& stream() { return message_; }

 private:
  std::ostringstream message_;
  std::string place_;
};

/// Makes a void expression of a stream, with a lower precedence than <<.
struct Discard {
  void operator&(std::ostream&) const {}
};

/// For a thread that has nobody to throw to.
[[noreturn]] void ExitWithError(const std::exception& error);

}  // namespace caffe

// For a user's mistake: the message stands alone, without condition or line.
#define REFUSE_IF(condition) \
  !(condition) ? (void)0 : ::caffe::Discard() & ::caffe::Failure().stream()

// LOG(FATAL) and every CHECK go through these two. glog's own hook cannot
// throw, because it is called from a noexcept destructor.
#undef COMPACT_GOOGLE_LOG_FATAL
#define COMPACT_GOOGLE_LOG_FATAL ::caffe::Failure(__FILE__, __LINE__)
#undef CHECK_OP
#define CHECK_OP(name, op, a, b) CHECK_OP_LOG(name, op, a, b, ::caffe::Failure)

#endif  // CAFFE_SYSTEM_ERROR_HPP_
