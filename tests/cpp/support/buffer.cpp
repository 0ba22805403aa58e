#include "support/buffer.h"

#include <cstring>
#include <utility>

#include "support/backend.h"

namespace hipattn::test {

Buffer::Buffer(DType dtype, int64_t count)
    : dtype_(dtype), count_(count), data_(allocate_on_device(bytes())) {
  const std::vector<uint8_t> ones(bytes(), 0xff);
  if (count_ > 0) copy_to_device(data_, ones.data(), bytes());
}

Buffer::Buffer(DType dtype, const Values& values) : Buffer(dtype, static_cast<int64_t>(values.size())) {
  upload(values);
}

Buffer::Buffer(Buffer&& other) noexcept
    : dtype_(other.dtype_), count_(other.count_), data_(std::exchange(other.data_, nullptr)) {}

Buffer& Buffer::operator=(Buffer&& other) noexcept {
  std::swap(dtype_, other.dtype_);
  std::swap(count_, other.count_);
  std::swap(data_, other.data_);
  return *this;
}

Buffer::~Buffer() {
  if (data_ != nullptr) free_on_device(data_, bytes());
}

void Buffer::upload(const Values& values) {
  if (static_cast<int64_t>(values.size()) != count_)
    throw std::length_error("the values don't fit the buffer");
  const int width = element_bytes(dtype_);
  std::vector<uint8_t> packed(bytes());
  for (int64_t index = 0; index < count_; ++index) {
    const uint64_t bits = encode(dtype_, values[index]);
    std::memcpy(&packed[index * width], &bits, width);
  }
  if (count_ > 0) copy_to_device(data_, packed.data(), bytes());
}

Values Buffer::download() const {
  const int width = element_bytes(dtype_);
  std::vector<uint8_t> packed(bytes());
  if (count_ > 0) copy_to_host(packed.data(), data_, bytes());
  Values values(count_);
  for (int64_t index = 0; index < count_; ++index) {
    uint64_t bits = 0;
    std::memcpy(&bits, &packed[index * width], width);
    values[index] = decode(dtype_, bits);
  }
  return values;
}

}  // namespace hipattn::test
