#pragma once

#define HIPATTN_TARGETS "gfx90a:xnack-;gfx950;gfx1031"
#define HIPATTN_ROCWMMA_TARGETS "gfx90a:xnack-"
