// Lets a struct stand for a run of an op's arguments, so that one list of its fields gives the schema, and
// moves the values on and off the dispatcher's stack. torch's own unboxing takes no structs.
#pragma once

#include <ATen/core/jit_type.h>

#include <algorithm>
#include <sstream>
#include <string>
#include <tuple>
#include <type_traits>
#include <vector>

#include "torch/common/dispatch.h"

namespace hipattn::ops {

// The base of such a struct. Its `for_each_field(visit)` calls `visit(name in the schema, field)` in order.
struct ArgumentStruct {};

struct SchemaFormat {
  std::string_view defaults_from;         // this field and the later ones default to their initial values
  std::string_view keywords_from;         // and from this one on, they can't be given by position
  std::vector<std::string_view> written;  // tensors that the op changes
};

// For example "Tensor q, float? scale=None".
template <class Struct>
std::string schema_of(const SchemaFormat& format = {}) {
  std::ostringstream schema;
  const char* separator = "";
  bool has_default = false;
  Struct().for_each_field([&](std::string_view name, const auto& value) {
    has_default |= name == format.defaults_from;
    schema << std::exchange(separator, ", ") << (name == format.keywords_from ? "*, " : "")
           << c10::getTypePtrCopy<std::decay_t<decltype(value)>>()->str();
    if (std::count(format.written.begin(), format.written.end(), name) > 0) schema << "(" << name << "!)";
    schema << " " << name;
    if (has_default) schema << "=" << c10::IValue(value);
  });
  return schema.str();
}

template <class Value, class Visit>
void for_each_argument(Value& value, const Visit& visit) {
  if constexpr (std::is_base_of_v<ArgumentStruct, Value>) {
    value.for_each_field([&](const char* /*name*/, auto& field) { visit(field); });
  } else {
    visit(value);
  }
}

template <class Value>
void unbox(c10::IValue boxed, Value& value) {
  value = std::move(boxed).to<Value>();
}
// In torch 2.11 and earlier, `to` takes no DimVector.
inline void unbox(const c10::IValue& boxed, at::DimVector& value) { value = boxed.toDimVector(); }
inline void unbox(const c10::IValue& boxed, std::optional<at::DimVector>& value) {
  if (!boxed.isNone()) value = boxed.toDimVector();
}

// Fills `values` in turn from the IValues at `next`, which may be a move_iterator.
template <class Iterator, class... Values>
void read_arguments(Iterator next, Values&... values) {
  const auto read = [&](auto& value) { unbox(*next++, value); };
  (for_each_argument(values, read), ...);
}

template <class... Values>
torch::jit::Stack stack_of(Values... values) {
  constexpr size_t kMostArguments = 40;
  torch::jit::Stack stack;
  stack.reserve(kMostArguments);
  (for_each_argument(values, [&](auto& value) { stack.emplace_back(std::move(value)); }), ...);
  return stack;
}

// Returns the op's results.
template <class... Values>
torch::jit::Stack call_op(const c10::OperatorHandle& op, Values&&... values) {
  torch::jit::Stack stack = stack_of(std::forward<Values>(values)...);
  op.callBoxed(stack);
  return stack;
}

// In place of `library.impl`, for a kernel with structs among its parameters. They must own their values.
template <class... Results, class... Parameters>
void register_kernel(torch::Library& library, const char* op, c10::DispatchKey key,
                     std::tuple<Results...> (*kernel)(Parameters...)) {
  register_boxed(library, op, key, [=](const BoxedCall& call) {
    torch::jit::Stack& stack = *call.stack;
    const auto first = stack.end() - static_cast<ptrdiff_t>(call.arguments().size());
    std::tuple<std::decay_t<Parameters>...> arguments;
    std::apply([&](auto&... each) { read_arguments(std::make_move_iterator(first), each...); }, arguments);
    stack.erase(first, stack.end());
    std::apply([&](Results&&... results) { (stack.emplace_back(std::move(results)), ...); },
               std::apply(kernel, std::move(arguments)));
  });
}

}  // namespace hipattn::ops
