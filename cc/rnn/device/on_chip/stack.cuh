// Overloads that let a kernel take the arguments of either one layer or a stack.
//
// A stack's *stages* are its layers and the feeds between them, in the order of their work. The
// kernel treats each stage as a layer, and they all run at once, a few steps apart.
#pragma once

#include "rnn/device/on_chip/loop.cuh"

namespace jaxgpu::rnn {

template <class L, class Args>
__device__ __forceinline__ auto* weights_of(const Args& args, int layer) {
  const int64_t size = int64_t{L::Cell::kGates} * args.problem.pitch * args.problem.pitch;
  return static_cast<const typename L::T*>(args.w_hh) + layer * size;
}

template <class Args>
__device__ __forceinline__ Span span_of(const Args& args, Place corner, int rows) {
  return {args.problem, args.masks, Args::kPass, corner, rows};
}

template <class L, class Args, class Port>
__device__ __forceinline__ void run_cells(const Args& args, Place place, Span span, Port&& port) {
  run_strand<L, false>(args, place, span, port);
}

template <class L, class Args>
__device__ __forceinline__ auto* weights_of(const StackArgs<Args>& args, int layer) {
  const int stage = layer / args.problem.groups, group = layer % args.problem.groups;
  return stage % 2 ? weights_of<L>(args.feeds[stage / 2], group)
                   : weights_of<L>(args.layers[stage / 2], group);
}

template <class Args>
__device__ __forceinline__ Span span_of(const StackArgs<Args>& args, Place corner, int rows) {
  corner.layer %= args.problem.groups;
  return span_of(args.layers[0], corner, rows);
}

template <class L, class Args, class Port>
__device__ __forceinline__ void run_cells(const StackArgs<Args>& args, Place place, Span span,
                                          Port&& port) {
  const int stage = place.layer / args.problem.groups;
  place.layer %= args.problem.groups;
  if (stage % 2) {
    run_strand<L, true>(args.feeds[stage / 2], place, span, port);
  } else {
    run_strand<L, true>(args.layers[stage / 2], place, span, port);
  }
}

}  // namespace jaxgpu::rnn
