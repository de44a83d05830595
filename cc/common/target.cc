#include "common/target.h"

#include "runtime/compiler.h"
#include "runtime/stream_queue.h"

// All of a call's attributes, undecoded.
template <>
struct xla::ffi::AttrDecoding<XLA_FFI_Attrs> {
  using Type = XLA_FFI_Attrs;
  static std::optional<Type> Decode(XLA_FFI_AttrType, const void* attributes, DiagnosticEngine&) {
    return *static_cast<const XLA_FFI_Attrs*>(attributes);
  }
};

namespace jaxgpu {
namespace {

// XLA runs the early stages at every execution, so a call that is ready returns at once.
Status get_ready(const char* name, Enqueue enqueue, Frame& frame, bool may_put_off_loading) {
  Context* context = nullptr;
  JAXGPU_TRY(Context::current(&context));
  const std::string signature = frame.signature(name);
  if (context->is_ready_for(signature)) return {};

  ListingQueue queue(context->device());
  frame.forget_addresses();
  JAXGPU_TRY(enqueue(frame, &queue));
  for (const Launch& launch : queue.launches()) {
    start_compiling(launch.kernel, context->device().compute_capability);
  }
  // Loading beside another GPU's live collective can deadlock, and after the prepare stage there
  // may be one. So with several GPUs, a call loads at once, without waiting for other calls to
  // start compiling.
  if (may_put_off_loading && context->is_alone()) return {};
  for (const Launch& launch : queue.launches()) {
    CUfunction function = nullptr;
    JAXGPU_TRY(context->load(launch.kernel, &function));
  }
  context->set_ready_for(signature);
  return {};
}

// Before CUDA 12.6, a conditional graph may hold no cooperative launch, and XLA may capture a call
// into one. If the driver cannot be asked, the first call says why.
bool may_capture_cooperative_launches() {
  int version = 0;
  return JAXGPU_CUDA(cuDriverGetVersion, &version).ok() && version >= 12060;
}

}  // namespace

Status prepare_stage(const char* name, Enqueue enqueue, Frame& frame, CUstream) {
  (void)get_ready(name, enqueue, frame, true);  // The next stage meets any fault, and reports it.
  return {};
}

Status initialize_stage(const char* name, Enqueue enqueue, Frame& frame, CUstream) {
  return get_ready(name, enqueue, frame, false);
}

Status execute_stage(const char*, Enqueue enqueue, Frame& frame, CUstream stream) {
  Context* context = nullptr;
  JAXGPU_TRY(Context::current(&context));
  StreamQueue queue(*context, stream);
  return enqueue(frame, &queue);
}

Status check_stage(const char*, Enqueue enqueue, Frame& frame, CUstream) {
  return enqueue(frame, nullptr);
}

ffi::Ffi* bind_stage(const char* name, Enqueue enqueue, Stage stage, bool may_cooperate) {
  const auto with_stream = [=](CUstream stream, ffi::RemainingArgs operands,
                               ffi::RemainingRets results, XLA_FFI_Attrs attributes) {
    Frame frame = Frame::of(operands, results, attributes);
    const Status status = stage(name, enqueue, frame, stream);
    if (status.ok()) return ffi::Error::Success();
    const bool internal = status.code == Status::Code::kInternal;
    return ffi::Error(internal ? ffi::ErrorCode::kInternal : ffi::ErrorCode::kInvalidArgument,
                      concat(name, ": ", status.message));
  };
  const auto without_stream = [=](ffi::RemainingArgs operands, ffi::RemainingRets results,
                                  XLA_FFI_Attrs attributes) {
    return with_stream(nullptr, operands, results, attributes);
  };

  // XLA wants the same traits of every stage.
  const bool may_capture = !may_cooperate || may_capture_cooperative_launches();
  const ffi::Traits traits = may_capture ? ffi::Traits::kCmdBufferCompatible : ffi::Traits{};
  const auto bind = [=](auto binding, auto function) -> ffi::Ffi* {
    return std::move(binding)
        .RemainingArgs()
        .RemainingRets()
        .template Attrs<XLA_FFI_Attrs>()
        .To(function, {traits})
        .release();
  };
  if (stage == prepare_stage) return bind(ffi::Ffi::BindPrepare(), without_stream);
  if (stage == initialize_stage) return bind(ffi::Ffi::BindInitialize(), without_stream);
  if (stage == check_stage) return bind(ffi::Ffi::Bind(), without_stream);
  return bind(ffi::Ffi::Bind().Ctx<ffi::PlatformStream<CUstream>>(), with_stream);
}

}  // namespace jaxgpu
