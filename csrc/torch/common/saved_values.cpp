#include "torch/common/saved_values.h"

#include <ATen/SavedTensorHooks.h>  // private: nothing else tells whether hooks are installed
#include <ATen/ops/from_blob.h>
#include <c10/util/bit_cast.h>
#include <torch/csrc/autograd/custom_function.h>

#include <algorithm>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "torch/common/dispatch.h"

namespace hipattn::ops {
namespace {

using at::Tensor;
using c10::IValue;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;
using torch::jit::Stack;

// Not a subclass, a fake tensor or a transform's wrapper.
bool has_own_memory(const Tensor& tensor) {
  constexpr c10::DispatchKeySet kWrappers(
      {c10::DispatchKey::Python, c10::DispatchKey::Functionalize, c10::DispatchKey::FuncTorchGradWrapper});
  return tensor.defined() && tensor.has_storage() && !tensor.key_set().has_any(kWrappers);
}

// A tensor's version at one time. It holds the private counter, since the tensor would keep its memory alive.
class Version {
 public:
  explicit Version(const Tensor& tensor) {
    if (!tensor.defined() || tensor.is_inference()) return;
    counter_ = tensor.unsafeGetTensorImpl()->version_counter();
    number_ = counter_.current_version();
    if (has_own_memory(tensor)) storage_ = tensor.storage().getWeakStorageImpl();
  }

  bool is_current() const { return !counter_.enabled() || counter_.current_version() == number_; }

  // A hook may have made a copy in time.
  bool is_stale_in(const Tensor& unpacked) const {
    return !is_current() && storage_ && has_own_memory(unpacked) &&
           storage_->lock().get() == unpacked.storage().unsafeGetStorageImpl();
  }

 private:
  c10::VariableVersion counter_{c10::VariableVersion::DISABLED};
  uint32_t number_ = 0;
  std::optional<c10::weak_intrusive_ptr<c10::StorageImpl>> storage_;
};

using Versions = std::vector<Version>;

void delete_versions(void* versions) { delete static_cast<Versions*>(versions); }

// An empty tensor whose storage owns the versions of `tensors`. Only a tensor can pass through hooks and
// compiled autograd. No mode or tracer sees it made.
Tensor stamp_of(at::TensorList tensors) {
  auto versions = std::make_unique<Versions>(tensors.begin(), tensors.end());
  return at::for_blob(nullptr, {0})
      .context(versions.release(), delete_versions)
      .options(at::kByte)
      .make_tensor();
}

// Null for a copy of a stamp, or a fake one.
const Versions* versions_in(const Tensor& stamp) {
  return has_own_memory(stamp) ? stamp.storage().data_ptr().cast_context<Versions>(delete_versions) : nullptr;
}

// `saved` has the tensors at `places`. The first of `stamps` that is no copy has their versions.
void require_unchanged(at::TensorList stamps, at::TensorList saved, at::IntArrayRef places) {
  const auto* stamp = std::find_if(stamps.begin(), stamps.end(), versions_in);
  if (stamp == stamps.end()) return;
  for (size_t index = 0; index < saved.size(); ++index) {
    TORCH_CHECK(!versions_in(*stamp)->at(places.at(index)).is_stale_in(saved[index]), "an input of shape ",
                saved[index].sym_sizes(),
                " that hipattn needs for a gradient has been modified by an inplace operation since the "
                "forward pass. Change a copy of it, or use an operation that is not in place.");
  }
}

// A compiler drops an op whose result is unused, so this one gives a 1 to multiply by.
Tensor require_unchanged_in_graph(at::TensorList stamps, at::TensorList saved, at::IntArrayRef places) {
  require_unchanged(stamps, saved, places);
  return saved.at(0).new_ones({}, at::kInt);
}

// Compiled autograd knows a graph by the hashes of what was saved. A tuple's is weak: the windows (1, 1) and
// (2, 64) share one, as do None and 0. A string's is not.
std::string cache_key_of(const Stack& values) {
  std::string text;
  for (const IValue& value : values) {
    if (value.isString()) {
      text += value.toStringRef();
    } else if (value.isDouble()) {
      text += std::to_string(c10::bit_cast<int64_t>(value.toDouble()));
    } else if (!value.isNone()) {
      text += std::to_string(value.isBool() ? int64_t{value.toBool()} : value.toInt());
    }
    text += ',';
  }
  return text;
}

}  // namespace

// Tensors go where hooks and version checks see them. Compiled autograd hashes the rest, so it holds no list.
void save(AutogradContext* context, Stack values) {
  variable_list tensors;
  tensors.reserve(values.size() + 1);
  for (IValue& value : values) {
    tensors.push_back(value.isTensor() ? std::exchange(value, {}).toTensor() : Tensor());
  }
  if (at::SavedTensorDefaultHooks::get_hooks() && has_own_memory(tensors.front())) {
    // Through a checkpoint's hooks, backward gets the stamp of the recomputed tensors in place of this one.
    tensors.push_back(stamp_of(tensors));
    context->saved_data["stamp"] = tensors.back();
  }
  context->save_for_backward(std::move(tensors));
  context->saved_data["cache_key"] = cache_key_of(values);
  context->saved_data["values"] = c10::ivalue::Tuple::create(std::move(values));
}

Stack saved_in(AutogradContext* context, Places unread) {
  Stack values = context->saved_data["values"].toTupleRef().elements().vec();
  const variable_list tensors = context->get_saved_variables();
  const bool is_stamped = tensors.size() > values.size();
  variable_list read;
  std::vector<int64_t> places;
  for (size_t place = 0; place < values.size(); ++place) {
    if (!tensors[place].defined()) continue;
    values[place] = tensors[place];
    if (!is_stamped || unread[place]) continue;
    read.push_back(tensors[place]);
    places.push_back(static_cast<int64_t>(place));
  }
  if (read.empty()) return values;

  const variable_list stamps{tensors.back(), context->saved_data["stamp"].toTensor()};
  if (has_own_memory(stamps.back())) {
    require_unchanged(stamps, read, places);
  } else {
    static const auto op = find_op<decltype(require_unchanged_in_graph)>("hipattn::_require_unchanged");
    IValue& last = *std::find_if(values.rbegin(), values.rend(), std::mem_fn(&IValue::isTensor));
    last = last.toTensor().mul(op.call(stamps, read, places));
  }
  return values;
}

Tensor watch_output(AutogradContext* context, const Tensor& output) {
  context->saved_data["output"] = stamp_of(output);
  return output.variable_data();
}

bool output_is_intact(AutogradContext* context) {
  const Versions* versions = versions_in(context->saved_data["output"].toTensor());
  return versions && versions->front().is_current();
}

TORCH_LIBRARY_FRAGMENT(hipattn, library) {
  define_op(library, "_require_unchanged(Tensor[] stamps, Tensor[] saved, int[] places) -> Tensor");
  library.impl("_require_unchanged", c10::DispatchKey::CompositeExplicitAutograd,
               TORCH_FN(require_unchanged_in_graph));
}

}  // namespace hipattn::ops
