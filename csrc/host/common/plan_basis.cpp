#include "host/common/plan_basis.h"

#include <stdexcept>

namespace hipattn::host {

const Device& record_device(detail::PlanBasis& basis, const Device& device, KernelPath requested) {
  require(!device.target.empty(), "the device has no target: take it from a queue, or from describe_device");
  require(device.compute_units > 0, "compute_units must be positive, but is ", device.compute_units);
  Device& record = basis.device;
  // Not the model, whose long name would cost an allocation.
  record.target = device.target;
  record.family = device.family;
  record.compute_units = device.compute_units;
  record.has_rocwmma = device.has_rocwmma;
  record.is_specialized = device.is_specialized && requested != KernelPath::portable;
  record.tuning = device.tuning;
  return record;
}

void BasisRecorder::overflow() { throw std::length_error("PlanBasis has too few words for this op"); }

void LaunchChecker::check_device(const Device& planned, const Device& device) {
  require(!planned.target.empty(), "the plan is empty: it must come from the op's plan function");
  require(planned.target == device.target, "the plan was made for ", planned.target,
          ", but the queue's device is ", device.target);
  require(planned.family == device.family && (device.has_rocwmma || !planned.has_rocwmma) &&
              (device.is_specialized || !planned.is_specialized),
          "the plan was made for a family, or for kernels, that the queue's ", device.target, " lacks");
}

void LaunchChecker::refuse_absence(const char* name) {
  refuse("the plan was made with ", name, ", but there is none");
}

}  // namespace hipattn::host
