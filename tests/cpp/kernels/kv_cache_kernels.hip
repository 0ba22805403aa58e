// The attention kernels that kv_cache_test.cpp reaches are in attention_forward_kernels.hip.
#include "hip/kv_cache/append.hip"
