// The constants of the recurrence's cost model. benchmarks/fit_costs.py fits them, and reads this
// file for their names, so each is a double on a line of its own.
//
// A name that ends in `rate` is bytes a cycle, and one that ends in `factor` has no unit. The rest
// are cycles. All are for one multiprocessor of an H100, unless a comment says otherwise. For other
// GPUs the planner scales the times of products by the device's rates.
#pragma once

namespace jaxgpu::rnn {

struct Costs {
  double tiny_start = 3000;
  double tiny_load = 1000;       // A warp's weights,
  double tiny_load_byte = 27;    // and going back, each byte of a lane's.
  double tiny_issue = 120;       // A step's instructions,
  double tiny_issue_weight = 2;  // and those for each of a lane's weights.
  double tiny_latency = 120;     // That a warp waits for its own results.

  double resident_start = 3200;
  double resident_load_rate = 20;         // Of weights.
  double resident_multiply = 200;         // A tile's product,
  double resident_slab = 33;              // and each of its slabs,
  double resident_tf32x3_slab = 130;      // or each as three TF32 products,
  double resident_fma_slab = 60;          // or by FMA.
  double resident_spill_rate = 160;       // Of the weights that are in shared memory.
  double resident_gate = 13;              // One gate of one of a cell thread's units,
  double resident_exact_gate = 24;        // or the same with exact activations.
  double resident_block_link = 120;       // Both hand-overs of a step, within a block
  double resident_cluster_link = 230;     // and within a cluster.
  double resident_cluster_rate = 19;      // Of what crosses the cluster.
  double resident_exchange_factor = 1.6;  // How long an exchange is busy, over its latency,
  double resident_cell_factor = 3.3;      // and the same for a cell warp, with its chores.
  double resident_forward_store_rate = 8;
  double resident_backward_store_rate = 4.4;

  double wide_start = 5000;
  double wide_load_rate = 12;  // Of weights.
  double wide_link = 1850;     // The trip through L2, and the cells.
  double wide_operand_rate = 29;
  double wide_mma = 2.5;  // One instruction.
  double wide_scaled_factor = 1.3;

  double streaming_start = 29300;
  double streaming_transpose_rate = 680;  // The whole chip's.
  double streaming_load_rate = 79.7;
  double streaming_depth_byte = 1.82;    // The least time for each byte of k.
  double streaming_product_rate = 3460;  // Bytes of k, times the results that they are for.
  double streaming_sum_rate = 14.8;      // Of sums, to the cells.
  double streaming_cells = 3410;         // A tile's cells,
  double streaming_cell = 0.425;         // each of them,
  double streaming_cell_part = 0.3;      // and each block that it adds sums from, if K is split.
  double streaming_link = 1020;          // From the end of a stripe's round to its next operand.
  double streaming_cell_traffic_factor = 12.5;    // Values that pass through L2 for each gate,
  double streaming_folded_traffic_factor = 7.93;  // or the same if the projection is folded.
  double streaming_l2_rate = 5290;                // The whole chip's.
  double streaming_memory_rate = 1080;            // The whole chip's, for weights that miss L2.

  double stepwise_barrier = 3400;
  double stepwise_load_rate = 39;
  double stepwise_product_rate = 1800;  // Bytes of k, times the results that they are for.
  double stepwise_tf32x3_factor = 3.2;
  double stepwise_fma_factor = 16;        // For float32.
  double stepwise_cells = 940;            // A tile's cells,
  double stepwise_cell = 0.2;             // each of them,
  double stepwise_gate = 0.65;            // and each of their gates.
  double stepwise_overlap_factor = 0.25;  // The share of a tile that a pair of them saves.
};

}  // namespace jaxgpu::rnn
