// Before a chain: clears its channels, and packs the weights that it does not read in place.
//
// A block packs what one warp of chain_products.cuh will hold: [patch, part, lane] fragments, and then 16 bytes with
// their scale.
//
// Grid: (at least panels x 8 warps, weights).
#include "chain_fragments.cuh"

constexpr int THREADS = 256, WARPS = THREADS / 32;
enum Type : u64 { FLOAT, HALF, BFLOAT };

struct Weight {
  const void* address;
  Type type;
  u64 strides[3], heads, depth, width;
  u64 slices, across, splits, chunks, strips, parts;
  Words* fragments;

  INLINE float at(u32 head, u32 k, u32 n) const {
    if (k >= depth || n >= width) return 0.0f;
    const u64 offset = head * strides[0] + k * strides[1] + n * strides[2];
    if (type == FLOAT) return static_cast<const float*>(address)[offset];
    return type == HALF ? load(static_cast<const Half*>(address) + offset)
                        : load(static_cast<const BFloat*>(address) + offset);
  }
};

struct Arguments {
  Words* channels;
  u64 channel_words;
  Weight weights[24];
};

KERNEL(THREADS) chain_pack(const __grid_constant__ Arguments args) {
  const u32 stride = gridDim.x * gridDim.y * THREADS;
  for (u32 i = (blockIdx.y * gridDim.x + blockIdx.x) * THREADS + threadIdx.x; i < args.channel_words; i += stride)
    args.channels[i] = {};

  const Weight& weight = args.weights[blockIdx.y];
  const u32 slices = weight.slices, across = weight.across, splits = weight.splits;
  const u32 chunks = weight.chunks, strips = weight.strips, patches = chunks * 2 * strips;
  const u32 panel = blockIdx.x / PRODUCT_WARPS, lane = threadIdx.x % 32;
  if (panel >= weight.heads * slices * across) return;
  const Tiling tiling = {slices, across, splits, chunks, strips};
  const WeightPlace first = tiling.first(panel, blockIdx.x % PRODUCT_WARPS);
  const auto read = [&](u32 p) {
    Patch patch;
    UNROLLED(run, 2) {
      const WeightPlace offset = tiling.offset(p, run);
      UNROLLED(i, 4) patch[run][i] = __float_as_uint(weight.at(first.head, first.k + offset.k + i, first.n + offset.n));
    }
    return patch;
  };

  u32 largest = 0;
  for (u32 p = threadIdx.x / 32; p < patches; p += WARPS) {
    const Patch patch = read(p);
    UNROLLED(run, 2) largest = larger_finite(largest, patch[run]);
  }
  u32* of_warps = static_cast<u32*>(shared_memory());
  largest = warp_maximum(largest);
  if (lane == 0) of_warps[threadIdx.x / 32] = largest;
  __syncthreads();
  UNROLLED(other, WARPS) largest = max(largest, of_warps[other]);
  const float scale = scale_for(largest);

  Words* own = weight.fragments + blockIdx.x * (32 * patches * weight.parts + 1);
  if (threadIdx.x == 0) own[32 * patches * weight.parts] = {__float_as_uint(scale)};
  for (u32 p = threadIdx.x / 32; p < patches; p += WARPS) {
    const Patch patch = read(p);
    for (u32 part = 0; part < weight.parts; ++part)
      own[32 * (p * weight.parts + part) + lane] = fragment_of(patch, scale, part);
  }
}
