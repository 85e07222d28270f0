#ifndef CAFFE_ENGINE_SETTINGS_HPP_
#define CAFFE_ENGINE_SETTINGS_HPP_

namespace caffe::engine {

enum class Engine { kDefault, kCaffe, kGraph, kOneDnn };

/// What CAFFE_ENGINE says in the environment.
Engine ChosenEngine();

}  // namespace caffe::engine

#endif  // CAFFE_ENGINE_SETTINGS_HPP_
