// The variants of attention's forward kernel, and what each supports.
#pragma once

#include "host/attention/features.h"

namespace hipattn::host {

inline constexpr KernelSpec kGeneralForwardSpec{"general",
                                                "hip/attention/forward.h",
                                                "AttentionForward",
                                                {kMask, kLogitTransforms, kDropout, kPagedKv, kSplitKv}};
// With either of its tiles. It is built for 16-bit heads of up to 256 on matrix units.
inline constexpr KernelSpec kPlainForwardSpec{
    "plain", kGeneralForwardSpec.header, kGeneralForwardSpec.body, {}};

}  // namespace hipattn::host
