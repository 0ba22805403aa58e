// One translation unit for two small folders, because reading torch's headers takes most of a file's time.
#include "torch/indexer/ops.cpp"
#include "torch/indexer/training_ops.cpp"
#include "torch/merge/ops.cpp"
