// One translation unit for the folder, because reading torch's headers takes most of a file's time.
#include "torch/attention/autograd.cpp"
#include "torch/attention/ops.cpp"
#include "torch/attention/passes.cpp"
