// All that a kernel test needs.
#pragma once

#include <doctest/doctest.h>

#include "support/backend.h"
#include "support/buffer.h"
#include "support/compare.h"
#include "support/values.h"
