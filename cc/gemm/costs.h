// The constants of the wgmma and FMA kernels' cost models. benchmarks/fit_costs.py fits them, and
// reads this file for their names, so each is a double on a line of its own.
//
// A name that ends in `rate` is bytes a cycle, and one that ends in `factor` has no unit. The rest
// are cycles. All are for one multiprocessor of an H100.
#pragma once

namespace jaxgpu::gemm {

struct Costs {
  double wgmma_column = 0.5;  // Each column of one instruction.
  double shared_memory_rate = 128;
  double l2_rate = 48;
  double l2_power_factor = 0.25;  // The share of its time by which L2 slows the rest.
  double results = 600;           // The time to finish a tile,
  double result_rate = 64;        // and to store it.

  // The FMA kernel. The first five are for one warp.
  double fma_read = 0.23;     // To read a word from shared memory.
  double fma_load = 4.04;     // To load a value, and put it there.
  double fma_start = 21.4;    // To find its tile.
  double fma_store = 2.47;    // To store a result,
  double fma_scatter = 0.28;  // and this more for each in a run that is unaligned.
  double fma_latency = 821;   // From asking for a step's values to having them.
  double fma_serial = 0.61;   // For each instruction of a warp that runs alone.
  double fma_launch = 2360;
  double fma_l2_rate = 21.9;
  double memory_rate = 13.5;
  double short_step_factor = 4.84;  // Long lines come slower by this, over the values in a step.
};

}  // namespace jaxgpu::gemm
