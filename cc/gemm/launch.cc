#include "gemm/launch.h"

#include "gemm/device/layout.h"

namespace jaxgpu::gemm {
namespace {

std::string format_of(Mode mode) {
  return instance("jaxgpu::gemm::Format", piece_type(mode), plane_count(mode));
}

const char* source_of(const Operand& operand, bool is_gathered) {
  if (is_gathered) return "jaxgpu::gemm::Source::kGathered";
  return operand.k_major ? "jaxgpu::gemm::Source::kKMajor" : "jaxgpu::gemm::Source::kLineMajor";
}

// A thin product rounds as its mode says. Other products are read exactly, whatever their mode.
std::string fma_tile(const Product& p, int tiling) {
  const bool rounds = p.is_thin && p.a.type == DType::kFloat32 && p.mode != Mode::kIeee;
  const std::string reading = rounds ? instance("jaxgpu::gemm::Rounded", piece_type(p.mode))
                                     : instance("jaxgpu::gemm::Exact", p.a.type);
  return instance("jaxgpu::gemm::FmaTile", tiling, reading, source_of(p.a, p.gathers),
                  source_of(p.b, false));
}

// The steps after which a product in two pieces takes its main sum off the tensor core.
//
// The bias from truncating a run does not depend on K, while FMA's error shrinks with it. So a
// short sum takes shorter runs, to stay ahead of FMA on same-sign data.
int wgmma_run(const Product& p) {
  return has_two_pieces(p.mode) && p.k() < 1024 ? kSteps / 2 : kSteps;
}

Status run_jobs(Kernel kernel, const std::vector<Packing>& packings, int parts,
                bool ends_at_the_start, Queue& queue) {
  const auto blocks = [&](const Packing& packing) {
    return packing.from.batches * ceil_div(packing.from.lines, kSquareSide) * parts;
  };
  const Jobs jobs = {
      {packings.front(), packings.back()}, blocks(packings.front()), parts, ends_at_the_start};
  const int64_t total = jobs.first_blocks + (packings.size() == 2 ? blocks(packings.back()) : 0);
  return queue.launch(std::move(kernel), {total, kThreads}, jobs);
}

Tensor operand_tensor(const Operand& operand, Mode mode, int tile_lines) {
  const bool k_major = operand.k_major;
  const TensorShape shape = {
      {k_major ? operand.depth : operand.lines, k_major ? operand.lines : operand.depth,
       plane_count(mode), operand.batches},
      {operand.pitch, has_two_pieces(mode) ? operand.plane_stride : operand.batch_stride,
       operand.batch_stride},
      half_panel_rows(k_major, tile_lines)};
  return {operand.data, operand.type, mode == Mode::kTf32, shape};
}

// The low plane follows the high one as further images.
Tensor patch_tensor(const Product& p, int box_pixels) {
  const Sweep &down = p.patches.down(), &across = p.patches.across();
  const int64_t pixel_bytes = int64_t{p.patches.channels()} * size_of(p.a.type);
  const TensorShape shape = {
      {p.patches.channels(), across.inputs, down.inputs,
       int64_t{p.patches.images()} * plane_count(p.mode)},
      {pixel_bytes, pixel_bytes * across.inputs, pixel_bytes * across.inputs * down.inputs},
      box_pixels};
  const auto stride = [](const Sweep& s) { return uint32_t(s.outputs > 1 ? s.stride : 1); };
  const PixelWalk walk = {{-across.before, -down.before},
                          {int(across.overhang()), int(down.overhang())},
                          {stride(across), stride(down)}};
  return {p.a.data, p.a.type, p.mode == Mode::kTf32, shape, walk};
}

Kernel wgmma_kernel(const Product& p, int tile) {
  const std::string variant =
      instance("jaxgpu::gemm::Variant", format_of(p.mode), tile,
               source_of(p.a, gathers_by_threads(p)), p.b.k_major, wgmma_run(p));
  return {"gemm/device/sm90_wgmma.cuh", instance("gemm::wgmma_kernel", variant)};
}

}  // namespace

Status run_survey(const std::vector<Packing>& packings, Mode mode, bool ends_at_the_start,
                  Queue& queue) {
  if (packings.empty() || !has_two_pieces(mode)) return {};
  const int depth = packings.front().from.depth;
  for (const Packing& packing : packings) {
    if (!is_surveyed_atomically(depth)) break;
    const int64_t lines = int64_t{packing.from.batches} * packing.from.lines;
    JAXGPU_TRY(queue.fill(packing.survey, 0, 4 * lines * survey_words(depth)));
  }
  return run_jobs({"gemm/device/survey.cuh", "gemm::survey_kernel"}, packings, survey_blocks(depth),
                  ends_at_the_start, queue);
}

Status run_packing(const std::vector<Packing>& packings, Mode mode, Queue& queue) {
  if (packings.empty()) return {};
  const Packing& first = packings.front();
  const std::string name =
      instance("gemm::pack_kernel", first.from.type, format_of(mode), first.to.k_major);
  return run_jobs({"gemm/device/pack.cuh", name}, packings, ceil_div(first.from.depth, kSquareSide),
                  false, queue);
}

Status run_image_packing(const Packing& packing, const Patches& patches, Mode mode, Queue& queue) {
  const int64_t values = patches.image_values();
  const Images images = {packing, patches.images(), image_parts(values), values};
  const Grid grid = {int64_t{packing.from.batches} * images.count * images.parts, kThreads};
  if (has_two_pieces(mode)) {
    JAXGPU_TRY(queue.launch({"gemm/device/survey_images.cuh", "gemm::survey_images_kernel"}, grid,
                            images));
  }
  const std::string name = instance("gemm::pack_images_kernel", format_of(mode));
  return queue.launch({"gemm/device/pack_images.cuh", name}, grid, images);
}

Status run_copy_unless(const uint8_t* done, const Operand& from, void* to, Queue& queue) {
  const int64_t size = from.batch_stride / sizeof(uint16_t);
  const int blocks_per_matrix = std::min<int64_t>(ceil_div(size, 8 * kThreads), 1024);
  return queue.launch({"gemm/device/copy.cuh", "gemm::copy_kernel"},
                      {int64_t{from.batches} * blocks_per_matrix, kThreads}, done, from.data, to,
                      size, blocks_per_matrix);
}

Status run_wgmma(const Product& p, const Schedule& schedule, Queue& queue) {
  const Tile& tile = kTiles[schedule.tile];
  const bool gathers = gathers_by_threads(p);
  const int64_t c_pitch = int64_t{p.n()} * size_of(p.c_type);
  const TileOrder order(p, tile.rows * schedule.cluster, tile.columns);
  if (order.count > std::numeric_limits<int>::max()) {
    return invalid_argument("the product has ", order.count, " tiles; the limit is 2^31 - 1");
  }

  WgmmaArgs args = {{}, {}, {}, c_pitch % 16 == 0, p, schedule, order};
  if (!gathers) {
    const Tensor a = p.gathers ? patch_tensor(p, p.a.k_major ? tile.rows : 64)
                               : operand_tensor(p.a, p.mode, tile.rows);
    JAXGPU_TRY(queue.describe(a, &args.a));
  }
  JAXGPU_TRY(queue.describe(operand_tensor(p.b, p.mode, tile.columns), &args.b));
  if (args.has_c_map) {
    const int64_t matrices = int64_t{p.batch} * p.splits.count, matrix_bytes = c_pitch * p.m();
    const TensorShape shape = {
        {p.n(), p.m(), matrices, 1}, {c_pitch, matrix_bytes, matrix_bytes * matrices}, 16};
    JAXGPU_TRY(queue.describe({p.c, p.c_type, false, shape}, &args.c));
  }

  const int64_t clusters =
      std::min<int64_t>(order.count, queue.device().clusters[schedule.cluster]);
  const Grid grid = {clusters * schedule.cluster, (1 + tile.groups()) * kGroupThreads,
                     tile.shared_bytes(plane_count(p.mode), schedule.stages, gathers),
                     schedule.cluster};
  return queue.launch(wgmma_kernel(p, schedule.tile), grid, args);
}

Status run_mma(const Product& p, int stages, Queue& queue) {
  const int stage_bytes = mma_stage_bytes(plane_count(p.mode));
  const bool gathers = p.gathers && !p.has_taps_as_rows();
  const int origin_bytes = gathers ? kMmaOriginBytes : 0;
  const int depth = std::min(stages, (queue.device().shared_bytes - origin_bytes) / stage_bytes);
  const TileOrder order(p, kMmaSide, kMmaSide);
  const std::string name =
      instance("gemm::mma_kernel", format_of(p.mode), gathers, p.has_taps_as_rows());
  return queue.launch({"gemm/device/mma_sync.cuh", name},
                      {order.count, kThreads, depth * stage_bytes + origin_bytes}, p, order, depth);
}

Status run_few_rows(const Product& p, const Packing& b, Queue& queue) {
  const Device& device = queue.device();
  const FewRows sizes = {plane_count(p.mode), p.m() > 16 ? 2 : 1, size_of(piece_type(p.mode))};
  const int wanted = std::min<int>(ceil_div(p.splits.depth, FewRows::kDepth) + 1, kMaxStages);
  const int fitting = (device.shared_bytes - sizes.ring_start()) / sizes.stage_bytes();
  const int slots = device.instructions.has_async_copies() ? std::min(wanted, fitting) : 1;
  const int run = device.instructions.has_wgmma() ? wgmma_run(p) : mma_run(device.instructions);
  const TileOrder order(p, 16 * sizes.strips, FewRows::kColumns);
  const std::string name = instance("gemm::few_rows_kernel", format_of(p.mode), sizes.strips,
                                    b.from.k_major, b.from.pitch % 16 == 0 ? 16 : 4, run);
  const Grid grid = {order.count, FewRows::kThreads,
                     sizes.ring_start() + slots * sizes.stage_bytes()};
  return queue.launch({"gemm/device/few_rows.cuh", name}, grid, p, b, order, slots);
}

Status run_sum_of_splits(const Product& parts, void* c, DType c_type, Queue& queue) {
  const int64_t size = int64_t{parts.m()} * parts.n(), total = parts.batch * size;
  int adders = 1;
  while (adders < kThreads && 32 * adders < parts.splits.count) adders *= 2;
  const std::string name = instance("gemm::sum_kernel", c_type, parts.splits.count <= 4 ? 4 : 16);
  return queue.launch({"gemm/device/sum_of_splits.cuh", name},
                      {ceil_div(total, kThreads / adders), kThreads}, parts.c, c, total, size,
                      parts.splits.count, adders);
}

Status run_fma(const Product& p, int tiling, Queue& queue) {
  const FmaOrder order(p, kFmaTilings[tiling]);
  return queue.launch({"gemm/device/fma.cuh", instance("gemm::fma_kernel", fma_tile(p, tiling))},
                      {order.count, kFmaTilings[tiling].threads}, p, order);
}

Status run_stencil(const Product& p, Queue& queue) {
  const std::string name =
      instance("gemm::stencil_kernel", p.a.type, p.n() == 1 ? 1 : kStencilColumns);
  return queue.launch({"gemm/device/stencil.cuh", name},
                      {p.batch * ceil_div(p.m(), kStencilRows), kThreads}, p);
}

Status run_vast(const Product& dense, const Product& packed, Queue& queue) {
  // Small tiles are for products whose large ones would leave half of the GPU idle.
  const int multiprocessors = queue.device().multiprocessors;
  const bool is_large = 2 * TileOrder(dense, 128, 128).count > multiprocessors && dense.m() > 32;
  const Tile tile = is_large ? Tile{128, 128} : Tile{64, 32};
  const TileOrder order(dense, tile.rows, tile.columns);
  const std::string name = instance("gemm::vast_kernel", tile.groups(), tile.columns,
                                    dense.a.k_major, dense.b.k_major, dense.k() % 4 == 0);
  const Grid grid = {std::min<int64_t>(order.count, multiprocessors * (is_large ? 1 : 3)),
                     tile.groups() * kGroupThreads, kVastStages * tile.stage_bytes(2)};
  return queue.launch({"gemm/device/sm90_vast.cuh", name}, grid, dense, packed.a, packed.b, order);
}

Status run_repair(const Product& dense, const Product& packed, int tiling, Queue& queue) {
  const FmaOrder order(dense, kFmaTilings[tiling]);
  const std::string name = instance("gemm::repair_kernel", fma_tile(dense, tiling));
  return queue.launch({"gemm/device/repair.cuh", name}, {order.count, kFmaTilings[tiling].threads},
                      dense, packed.a, packed.b, order);
}

}  // namespace jaxgpu::gemm
