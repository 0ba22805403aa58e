// The attention kernels that kv_cache_test.cpp reaches are in attention_kernels.hip.
#include "hip/kv_cache/append.hip"
