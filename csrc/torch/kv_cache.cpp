// One translation unit for two small folders, because reading torch's headers takes most of a file's time.
#include "torch/kv_cache/ops.cpp"
#include "torch/kv_cache/slot_append.cpp"
#include "torch/rotary/ops.cpp"
