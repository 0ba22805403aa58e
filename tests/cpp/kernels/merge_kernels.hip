#include "hip/merge/merge_parts.hip"
