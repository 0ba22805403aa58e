// One translation unit for the folder, because reading torch's headers takes most of a file's time.
#include "torch/patch/calls.cpp"
#include "torch/patch/module.cpp"
#include "torch/patch/routing.cpp"
