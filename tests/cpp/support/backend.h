// What differs between the emulator and a GPU. emulator_backend.cpp or gpu_backend.hip defines it.
#pragma once

#include <cstddef>

#include "hipattn/queue.h"

namespace hipattn::test {

// The first GPU's default stream, or the emulator for $HIPATTN_TEST_TARGET (gfx942 if that is not set).
Queue& test_queue();

// Device memory, aligned to 16 bytes. On the emulator it ends within 16 bytes of unmapped pages.
void* allocate_on_device(size_t bytes);
void free_on_device(void* memory, size_t bytes) noexcept;

// Both wait for the kernels launched so far.
void copy_to_device(void* to, const void* from, size_t bytes);
void copy_to_host(void* to, const void* from, size_t bytes);

}  // namespace hipattn::test
