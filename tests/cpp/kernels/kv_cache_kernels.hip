// The attention kernels that kv_cache_test.cpp reaches are in the other files.
#include "hip/kv_cache/append.hip"
