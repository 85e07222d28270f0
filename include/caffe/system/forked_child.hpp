#ifndef CAFFE_SYSTEM_FORKED_CHILD_HPP_
#define CAFFE_SYSTEM_FORKED_CHILD_HPP_

#include <boost/shared_ptr.hpp>

namespace caffe {

/// Remembers the process that made it. A forked child has copies of its
/// parent's objects, but none of their threads.
class MadeHere {
 public:
  explicit operator bool() const { return forks_ == Forks(); }

 private:
  static int Forks();
  int forks_ = Forks();
};

/// For an object whose destructor waits for a thread: a child lets it be.
template <typename T>
boost::shared_ptr<T> LeakAfterFork(T* object) {
  return boost::shared_ptr<T>(object, [here = MadeHere()](T* doomed) {
    if (here) delete doomed;
  });
}

}  // namespace caffe

#endif  // CAFFE_SYSTEM_FORKED_CHILD_HPP_
