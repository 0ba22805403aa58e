#include "host/common/plan_basis.h"

namespace hipattn::host {

Device device_for_path(const Device& device, KernelPath requested) {
  require(!device.target.empty(), "the device has no target: take it from a queue, or from describe_device");
  require(device.compute_units > 0, "compute_units must be positive, but is ", device.compute_units);
  const bool is_specialized = device.is_specialized && requested != KernelPath::portable;
  // Without the model, whose long name would cost an allocation.
  return {device.target, device.family, device.compute_units, device.has_rocwmma, is_specialized, {},
          device.tuning};
}

LaunchChecker::LaunchChecker(const Device& planned, const Device& device) {
  require(!planned.target.empty(), "the plan is empty: it must come from the op's plan function");
  require(planned.target == device.target, "the plan was made for ", planned.target,
          ", but the queue's device is ", device.target);
  require(planned.family == device.family && (device.has_rocwmma || !planned.has_rocwmma) &&
              (device.is_specialized || !planned.is_specialized),
          "the plan was made for a family, or for kernels, that the queue's ", device.target, " lacks");
}

void LaunchChecker::refuse_presence(const char* name, bool is_given) {
  refuse("the plan was made ", is_given ? "without " : "with ", name, ", but there is ",
         is_given ? "one" : "none");
}

}  // namespace hipattn::host
