// One translation unit for the folder, because reading torch's headers takes most of a file's time.
#include "torch/common/call.cpp"
#include "torch/common/dispatch.cpp"
#include "torch/common/dtensor.cpp"
#include "torch/common/emulator_history.cpp"
#include "torch/common/module.cpp"
#include "torch/common/saved_tuning.cpp"
#include "torch/common/saved_values.cpp"
