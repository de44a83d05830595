// Turns a job into XLA FFI handlers. A job is a type with
//
//   static constexpr const char* kName;   the custom call's target
//   explicit Job(Call&);                  takes its buffers and attributes, and touches no device
//   Status launch(Queue&) const;          enqueues the work
//
// XLA takes all of a program's calls through one stage before it starts the next:
//
//   prepare      starts to compile the call's kernels, so those of all the calls compile together
//   initialize   waits for them, and loads them
//   execute      launches them, perhaps under graph capture
#pragma once

#include "common/call.h"
#include "runtime/driver.h"
#include "runtime/queue.h"

namespace jaxgpu {

// Validates a call and enqueues it. Without a queue, it only validates.
using Enqueue = Status (*)(const Frame&, Queue*);

struct Target {
  const char* name;
  Enqueue enqueue;
  XLA_FFI_Handler *prepare, *initialize, *execute;
  XLA_FFI_Handler* check;  // Validates, and stops. It runs on a CPU, so tests need no GPU for it.
};

// What a stage does with a call.
using Stage = Status (*)(const char* name, Enqueue, Frame&, CUstream);
Status prepare_stage(const char* name, Enqueue, Frame&, CUstream);
Status initialize_stage(const char* name, Enqueue, Frame&, CUstream);
Status execute_stage(const char* name, Enqueue, Frame&, CUstream);
Status check_stage(const char* name, Enqueue, Frame&, CUstream);

// Makes the binding that decodes an XLA call for a stage. Each handler keeps its own for good.
ffi::Ffi* bind_stage(const char* name, Enqueue, Stage, bool may_cooperate);

// kMayCooperate: whether any of the job's launches can be cooperative.
template <class Job, bool kMayCooperate = false>
class Handlers {
 public:
  static Target target() {
    return {Job::kName,
            enqueue,
            handler<prepare_stage>,
            handler<initialize_stage>,
            handler<execute_stage>,
            handler<check_stage>};
  }

 private:
  static Status enqueue(const Frame& frame, Queue* queue) {
    Call call(frame);
    const Job job(call);
    JAXGPU_TRY(call.check());
    return queue ? job.launch(*queue) : Status{};
  }

  template <Stage kStage>
  static XLA_FFI_Error* handler(XLA_FFI_CallFrame* frame) {
    static const ffi::Ffi* const bound = bind_stage(Job::kName, enqueue, kStage, kMayCooperate);
    return bound->Call(frame);
  }
};

}  // namespace jaxgpu
