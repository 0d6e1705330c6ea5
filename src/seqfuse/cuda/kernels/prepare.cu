// Runs before every time loop. It rearranges the weights, from torch's layout, into the fragments that each warp will
// hold, and zeroes the wide path's channels. Doing this on every call leaves no copy that could go stale.
//
// A block serves one warp of the time loop. Grid: (BLOCKS, PRODUCT_WARPS, products).
#include "weights.cuh"

struct Arguments {
  Fragments* fragments;  // [products, BLOCKS]
  Words* channels;
  u64 channel_words;
  const Real* matrices[2 * SWEEPS];
};

// N numbers of the row of one gate and unit, from `column` on; zeros outside the matrix. There is no branch here, so
// that many loads are under way at once.
template <int N>
INLINE Vector<float, N> read(const Real* matrix, bool wanted, u32 gate, u32 unit, u32 column) {
  constexpr int RUN = HIDDEN % N == 0 ? N : even_split(HIDDEN);
  Vector<float, N> numbers;
  UNROLLED(run, N / RUN) {
    const bool inside = wanted && unit < HIDDEN && column + run * RUN < HIDDEN;
    const Real* place = matrix + (inside ? (gate * HIDDEN + unit) * HIDDEN + column + run * RUN : 0);
    if constexpr (RUN == 1) {
      const float x = load(place);
      numbers[run] = inside ? x : 0.0f;
    } else {
      const auto stored = *reinterpret_cast<const Vector<Stored<Real>, RUN / 2>*>(place);
      UNROLLED(i, RUN) numbers[run * RUN + i] = inside ? widen<Real>(stored[i / 2])[i % 2] : 0.0f;
    }
  }
  return numbers;
}

using Patch = Vector<Vector<float, 8>, 2>;  // a lane's two rows of one strip, by its packet of one chunk

INLINE Patch read_patch(const Real* matrix, const Lane& lane, u32 strip, u32 chunk) {
  const u32 row = lane.row(strip), packet = lane.packet(chunk);
  const bool wanted = row < ROWS && chunk < CHUNKS && lane.has_packet(chunk);
  Patch patch;
  if constexpr (BACKWARD) {
    UNROLLED(k, 8) {
      const Pair x = read<2>(matrix, wanted, packet % GATES, packet / GATES * 8 + k, blockIdx.x / SLICES * ROWS + row);
      UNROLLED(i, 2) patch[i][k] = x[i];
    }
  } else {
    const u32 parcel = row / 2 / PARCEL_PAIRS, gate = parcel / (UNITS / 2) * PARCEL_PAIRS + row / 2 % PARCEL_PAIRS;
    const u32 unit = blockIdx.x * UNITS + parcel % (UNITS / 2) * 2;
    UNROLLED(i, 2) patch[i] = read<8>(matrix, wanted, gate, unit + i, packet * 8);
  }
  return patch;
}

constexpr int WARPS = PREPARE_THREADS / 32, ROUNDS = ceil_div(STRIPS * CHUNKS, WARPS);

// What brings the block's largest finite weight to the top of float16's range.
INLINE int scale_exponent(const Patch (&patches)[ROUNDS]) {
  u32 largest = 0, *of_warps = static_cast<u32*>(shared_memory());
  UNROLLED(round, ROUNDS) UNROLLED(k, 16) {
    const u32 bits = magnitude_bits(patches[round][k / 8][k % 8]);
    largest = max(largest, bits < 0x7f800000 ? bits : 0);
  }
  largest = __reduce_max_sync(ALL_LANES, largest);
  if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = largest;
  __syncthreads();
  UNROLLED(warp, WARPS) largest = max(largest, of_warps[warp]);
  return max(static_cast<int>(largest >> 23) - 127 - 14, -126);
}

KERNEL(PREPARE_THREADS) prepare(const __grid_constant__ Arguments args) {
  const u32 thread = blockIdx.y * 32 + threadIdx.x % 32, warp = threadIdx.x / 32, block = blockIdx.z * BLOCKS + blockIdx.x;
  const Lane lane = {thread};
  Patch patches[ROUNDS];
  UNROLLED(round, ROUNDS) {
    const u32 i = round * WARPS + warp;
    patches[round] = read_patch(args.matrices[blockIdx.z], lane, i % STRIPS, i / STRIPS);
  }

  const u32 all_threads = gridDim.z * BLOCKS * PRODUCT_WARPS * PREPARE_THREADS;
  for (u64 i = (block * PRODUCT_WARPS + blockIdx.y) * PREPARE_THREADS + threadIdx.x; i < args.channel_words; i += all_threads) {
    args.channels[i] = {};
  }

  Fragments& out = args.fragments[block];
  const int exponent = SCALED ? scale_exponent(patches) : 0;
  if (warp == 0) out.scales[thread] = power_of_two(exponent);
  UNROLLED(round, ROUNDS) UNROLLED(half, 2) {
    const u32 i = round * WARPS + warp;
    Words fragment;
    UNROLLED(w, 4) {
      const float* numbers = &patches[round][w % 2][half * 4 + w / 2 * 2];
      fragment[w] = narrow<Operand>(Pair{numbers[0], numbers[1]} * both(power_of_two(-exponent)));
    }
    if (i < STRIPS * CHUNKS) out.words[fragment_index(i / STRIPS, half, i % STRIPS)][thread] = fragment;
  }
}
