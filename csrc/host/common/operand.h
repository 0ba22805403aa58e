// Lets one check of an op's inputs serve both APIs. The check is a template over an `Api`, which describes
// each tensor as an Operand. Plans pass CppApi. The torch ops pass TorchApi (torch/common/operand.h), whose
// sizes may be symbolic, so the same check covers CPU, fake and GPU tensors before anything is allocated.
#pragma once

#include <initializer_list>
#include <iterator>
#include <optional>
#include <type_traits>

#include "host/common/checks.h"

namespace hipattn::host {

// A size, for a check against a limit. A symbolic one counts as 1, because a guard on it would bound an
// exported dimension. The plan checks it when the graph runs.
template <class Size>
int64_t known(const Size& size, [[maybe_unused]] int64_t if_symbolic = 1) {
  if constexpr (std::is_integral_v<Size>) {
    return size;
  } else {
    return size.maybe_as_int().value_or(if_symbolic);
  }
}

// A view of sizes or strides. A negative index counts from the end.
template <class Size>
class Shape {
 public:
  Shape() = default;
  Shape(const Size* sizes, size_t rank) : sizes_(sizes), rank_(static_cast<int>(rank)) {}
  Shape(const std::initializer_list<Size>& sizes) : Shape(std::data(sizes), sizes.size()) {}

  int rank() const { return rank_; }
  const Size& operator[](int dim) const { return sizes_[dim < 0 ? rank_ + dim : dim]; }
  Shape without_last(int count) const { return Shape(sizes_, rank_ - count); }

  bool operator==(const Shape& other) const {
    bool equal = rank_ == other.rank_;
    for (int dim = 0; equal && dim < rank_; ++dim) equal = sizes_[dim] == other.sizes_[dim];
    return equal;
  }

  friend std::ostream& operator<<(std::ostream& stream, const Shape& shape) {
    stream << "[";
    for (int dim = 0; dim < shape.rank_; ++dim) stream << (dim == 0 ? "" : ", ") << shape[dim];
    return stream << "]";
  }

 private:
  const Size* sizes_ = nullptr;
  int rank_ = 0;
};

// A tensor argument, under the name that the caller knows it by. It is false if the tensor was not given, and
// then meets every requirement. A `layout` names the dimensions for a message, as in "[batch, heads]".
template <class Api>
struct Operand {
  using Size = typename Api::Size;
  using Type = typename Api::Type;

  const char* name;
  bool is_given = false;
  Type type{DType::f32};
  Shape<Size> shape, strides;

  explicit operator bool() const { return is_given; }
  int rank() const { return shape.rank(); }
  bool has_type(DType dtype) const { return type == Type(dtype); }
  bool is_fp8() const { return has_type(DType::e4m3fn) || has_type(DType::e4m3fnuz); }

  void require_type(DType dtype) const {
    require(!is_given || has_type(dtype), name, " must be ", Type(dtype), ", but is ", type);
  }
  void require_type_of(const Operand& other) const {
    require(!is_given || type == other.type, name, " must have ", other.name, "'s type, ", other.type,
            ", but is ", type);
  }
  void require_index_type() const {
    require(!is_given || has_type(DType::i32) || has_type(DType::i64), name, " must be ", Type(DType::i32),
            " or ", Type(DType::i64), ", but is ", type);
  }
  void require_float() const {
    require(!is_given || is_float(type), name, " must be ", Api::kFloatTypes, ", but is ", type);
  }
  void require_rank(int wanted, const char* layout) const {
    require(!is_given || rank() == wanted, name, " must be ", layout, ", but has shape ", shape);
  }
  void require_shape(const char* layout, Shape<Size> wanted) const {
    require(!is_given || shape == wanted, name, " must have shape ", layout, " = ", wanted, ", but has ",
            shape);
  }
  void require_broadcast(const char* layout, Shape<Size> wanted) const {
    if (!Api::kIsTorch || !is_given) return require_shape(layout, wanted);
    bool fits = rank() <= wanted.rank();
    for (int dim = -1; fits && dim >= -rank(); --dim) fits = shape[dim] == 1 || shape[dim] == wanted[dim];
    require(fits, name, " must broadcast to ", layout, " = ", wanted, ", but has shape ", shape);
  }
  void require_with(const Operand& other) const {
    require(!is_given || other.is_given, name, " needs ", other.name, ", which is ", Api::kAbsent);
  }
  void require_without(const Operand& other) const {
    require(!is_given || !other.is_given, name, " and ", other.name,
            " are both given, but at most one may be");
  }
};

struct CppApi {
  using Size = int64_t;
  using Type = DType;
  static constexpr const char* kFloatTypes = "f16, bf16 or f32";
  static constexpr const char* kAbsent = "not given";
  // A TensorView has its full shape, and is broadcast by a stride of 0. A torch tensor may have a size of 1.
  static constexpr bool kIsTorch = false;

  // For an argument that the two APIs spell differently.
  static constexpr const char* name(const char* in_cpp, const char* /*in_torch*/) { return in_cpp; }

  template <int Rank>
  static Operand<CppApi> operand(const char* name, const TensorView<Rank>& view) {
    require(!has_negative(view.size), name, " has a negative size: ", view.size);
    return {name, true, view.dtype, Shape(view.size.data(), Rank), Shape(view.stride.data(), Rank)};
  }
  template <int Rank>
  static Operand<CppApi> operand(const char* name, const std::optional<TensorView<Rank>>& view) {
    return view ? operand(name, *view) : Operand<CppApi>{name};
  }
};

}  // namespace hipattn::host
