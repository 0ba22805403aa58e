#pragma once

#include <stdexcept>

namespace hipattn {

// The caller's arguments are wrong. Nothing was launched.
struct InvalidArgument : std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};

// The arguments are right, but this build or device can't run them, or a launch failed.
struct DeviceError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

}  // namespace hipattn
