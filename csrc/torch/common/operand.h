// Presents torch's tensors to the checks in csrc/host. host/common/operand.h explains how.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

#include "host/common/operand.h"

namespace hipattn::ops {

using OptionalTensor = std::optional<at::Tensor>;

// Prints as "float16". Nothing is looked up until then, so a check that passes costs nothing.
struct TypeName {
  explicit constexpr TypeName(at::ScalarType scalar_type) : type(scalar_type) {}
  explicit constexpr TypeName(DType dtype) : type(kScalarTypes[static_cast<int>(dtype)]) {}
  bool operator==(TypeName other) const { return type == other.type; }

  // In the order of DType.
  static constexpr at::ScalarType kScalarTypes[] = {
      at::kHalf, at::kBFloat16, at::kFloat,         at::kBool,
      at::kInt,  at::kLong,     at::kFloat8_e4m3fn, at::kFloat8_e4m3fnuz};
  at::ScalarType type;
};
std::ostream& operator<<(std::ostream& stream, TypeName name);

// CPU tensors may also be float64.
inline bool is_float(TypeName name) {
  return name.type == at::kHalf || name.type == at::kBFloat16 || name.type == at::kFloat ||
         name.type == at::kDouble;
}

// Throws InvalidArgument for None, and for a sparse or nested tensor, which may not even have sizes.
void require_strided(const char* name, const at::Tensor& tensor);

// The same, and unless `tensor` is on the device of the op's first tensor.
void require_same_device(const char* name, const at::Tensor& tensor, const char* first_name,
                         const at::Tensor& first);

struct TorchApi {
  using Size = c10::SymInt;
  using Type = TypeName;
  static constexpr const char* kFloatTypes = "float16, bfloat16, float32 or (on the CPU) float64";
  static constexpr const char* kAbsent = "None";
  static constexpr bool kIsTorch = true;

  static constexpr const char* name(const char* /*in_cpp*/, const char* in_torch) { return in_torch; }

  // Throws InvalidArgument unless the tensor is strided and on the device of `first`. Describe `first` first.
  host::Operand<TorchApi> operand(const char* name, const at::Tensor& tensor) const;
  host::Operand<TorchApi> operand(const char* name, const OptionalTensor& tensor) const {
    return tensor ? operand(name, *tensor) : host::Operand<TorchApi>{name};
  }

  const char* first_name;
  const at::Tensor& first;
};

}  // namespace hipattn::ops
