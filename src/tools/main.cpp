// Entry point of each of Caffe's tools: a failed check is a message, not a
// stack dump. The build gives the tool's own main() the name below.
#include <cstdio>
#include <exception>

int CaffeToolMain(int argc, char** argv);

int main(int argc, char** argv) {
  try {
    return CaffeToolMain(argc, argv);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "Error: %s\n", error.what());
    return 1;
  }
}
