// Turns a job into XLA FFI handlers. A job is a type with
//
//   static constexpr const char* kName;   the custom call's target
//   explicit Job(Call&);                  takes its buffers and attributes, and touches no device
//   Status launch(cudaStream_t) const;    enqueues the work
#pragma once

#include "common/call.h"

namespace jaxgpu {

struct Target {
  const char* name;
  XLA_FFI_Handler* run;
  XLA_FFI_Handler* check;  // Validates, and stops. It runs on a CPU, so tests need no GPU for it.
};

template <class Job>
class Handlers {
 public:
  static Target target() { return {Job::kName, run_handler, check_handler}; }

 private:
  static ffi::Error to_error(const Status& status) {
    if (status.ok()) return ffi::Error::Success();
    const bool internal = status.code == Status::Code::kInternal;
    return {internal ? ffi::ErrorCode::kInternal : ffi::ErrorCode::kInvalidArgument,
            concat(Job::kName, ": ", status.message)};
  }

  static ffi::Error run(cudaStream_t stream, ffi::RemainingArgs operands,
                        ffi::RemainingRets results, ffi::Dictionary attributes) {
    Call call(operands, results, attributes);
    const Job job(call);
    const Status checked = call.check();
    return to_error(checked.ok() ? job.launch(stream) : checked);
  }

  static ffi::Error check(ffi::RemainingArgs operands, ffi::RemainingRets results,
                          ffi::Dictionary attributes) {
    Call call(operands, results, attributes);
    [[maybe_unused]] const Job job(call);
    return to_error(call.check());
  }

  // Jobs keep no state, allocate nothing on the device and never wait, so XLA may capture them.
  static XLA_FFI_Error* run_handler(XLA_FFI_CallFrame* frame) {
    static const auto* handler = ffi::Ffi::Bind()
                                     .Ctx<ffi::PlatformStream<cudaStream_t>>()
                                     .RemainingArgs()
                                     .RemainingRets()
                                     .Attrs()
                                     .To(run, {ffi::Traits::kCmdBufferCompatible})
                                     .release();
    return handler->Call(frame);
  }

  static XLA_FFI_Error* check_handler(XLA_FFI_CallFrame* frame) {
    static const auto* handler =
        ffi::Ffi::Bind().RemainingArgs().RemainingRets().Attrs().To(check).release();
    return handler->Call(frame);
  }
};

}  // namespace jaxgpu
