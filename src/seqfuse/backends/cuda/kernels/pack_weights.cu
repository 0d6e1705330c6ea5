// Runs before a time loop that does not read its weights in place. It rearranges them into the fragments that each warp
// will hold; doing that on every call leaves no copy that could go stale. It also zeroes the wide path's channels.
//
// A block serves one warp of the time loop. Grid: (BLOCKS, PRODUCT_WARPS, products).
#include "fragments.cuh"

struct Arguments {
  Fragments* fragments;  // [products, BLOCKS]
  Words* channels;
  u64 channel_words;
  const Real* matrices[2 * SWEEPS];
};

constexpr int WARPS = PACK_THREADS / 32, ROUNDS = ceil_div(STRIPS * CHUNKS, WARPS);

// What brings the block's largest finite weight to the top of float16's range.
INLINE int scale_exponent(const Patch (&patches)[ROUNDS]) {
  u32 largest = 0, *of_warps = static_cast<u32*>(shared_memory());
  UNROLLED(round, ROUNDS)
    UNROLLED(k, 16) largest = larger_finite(largest, widen<Real>(patches[round][k / 8][k / 2 % 4])[k % 2]);
  largest = warp_maximum(largest);
  if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = largest;
  __syncthreads();
  UNROLLED(warp, WARPS) largest = max(largest, of_warps[warp]);
  return max(exponent_of(largest) - 14, -126);
}

KERNEL(PACK_THREADS) pack_weights(const __grid_constant__ Arguments args) {
  const u32 thread = blockIdx.y * 32 + threadIdx.x % 32, warp = threadIdx.x / 32,
            block = blockIdx.z * BLOCKS + blockIdx.x;
  const Lane lane = {thread};
  Patch patches[ROUNDS];
  UNROLLED(round, ROUNDS) {
    const u32 i = round * WARPS + warp;
    patches[round] = read_patch(args.matrices[blockIdx.z], lane, i % STRIPS, i / STRIPS);
  }

  const u32 all_threads = gridDim.z * BLOCKS * PRODUCT_WARPS * PACK_THREADS;
  const u32 own = (block * PRODUCT_WARPS + blockIdx.y) * PACK_THREADS + threadIdx.x;
  for (u64 i = own; i < args.channel_words; i += all_threads) args.channels[i] = {};

  Fragments& out = args.fragments[block];
  const int exponent = SCALED ? scale_exponent(patches) : 0;
  if (warp == 0) out.scales[thread] = power_of_two(exponent);
  UNROLLED(piece, ROUNDS * PARTS) {
    const int round = piece / PARTS, part = piece % PARTS;
    const auto halves = fragments_of(patches[round], power_of_two(-exponent), part);
    if (const u32 i = round * WARPS + warp; i < STRIPS * CHUNKS)
      UNROLLED(half, 2) out.words[fragment_index(i / STRIPS * PARTS + part, half, i % STRIPS)][thread] = halves[half];
  }
}
