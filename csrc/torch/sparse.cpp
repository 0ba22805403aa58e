// One translation unit for the folder, because reading torch's headers takes most of a file's time.
#include "torch/sparse/autograd.cpp"
#include "torch/sparse/flash_mla.cpp"
#include "torch/sparse/ops.cpp"
