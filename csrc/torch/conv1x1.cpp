// One translation unit for the folder, because reading torch's headers takes most of a file's time.
#include "torch/conv1x1/autograd.cpp"
#include "torch/conv1x1/ops.cpp"
