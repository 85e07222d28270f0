#ifndef CAFFE_ENGINES_SETTINGS_HPP_
#define CAFFE_ENGINES_SETTINGS_HPP_

namespace caffe::engines {

enum class Engine { kDefault, kCaffe, kGraph };

/// What CAFFE_ENGINE says in the environment.
Engine ChosenEngine();

}  // namespace caffe::engines

#endif  // CAFFE_ENGINES_SETTINGS_HPP_
