#include "hip/rotary/rotation.hip"
