// Hopper's plans are tested without NVIDIA's driver.
#include "hopper/attention/tensor_maps.h"

bool hipattn::host::encode_tensor_map(const TensorBoxes& /*boxes*/, void* /*map*/) { return false; }
