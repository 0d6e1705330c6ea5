// How a chain's weights become the fragments of mma instructions, in float16.
//
// A warp has [chunk, half, strip] patches of 16 by 16 weights, and a patch gives one fragment for each part. All are
// scaled alike, so that the warp's largest weight is at the top of float16's range.
#pragma once
#include "scaling.cuh"

constexpr int PRODUCT_WARPS = 8;

// A lane's share of a patch is two runs of four weights along the depth. They are neighbours along the width, and
// become rows g and g + 8 of a fragment. `send` orders an operand's depth to match.
using Run = Words;  // as bits, so that it can wait in a fragment's place
using Patch = Vector<Run, 2>;

struct WeightPlace {
  u32 head, k, n;
};

struct Tiling {
  u32 slices, across, splits, chunks, strips;

  // Of this lane's first weight.
  INLINE WeightPlace first(u32 panel, u32 warp) const {
    const u32 lane = threadIdx.x % 32;
    return {panel / across / slices, (panel / across % slices * splits + warp % splits) * chunks * 32 + lane % 4 * 4,
            (panel % across * (PRODUCT_WARPS / splits) + warp / splits) * strips * 16 + lane / 4 * 2};
  }

  // From there to one of its runs.
  INLINE WeightPlace offset(u32 patch, u32 run) const { return {0, patch / strips * 16, patch % strips * 16 + run}; }
};

INLINE u32 larger_finite(u32 largest, Run run) {
  UNROLLED(i, 4) largest = larger_finite(largest, __uint_as_float(run[i]));
  return largest;
}

INLINE float scale_for(u32 largest) { return power_of_two(max(exponent_of(largest), -100)); }

// It stands for its numbers times scale / 2^14.
INLINE Words fragment_of(const Patch& patch, float scale, bool low) {
  const Pair factor = both(power_of_two(14 - exponent_of(__float_as_uint(scale))));
  Words fragment;
  UNROLLED(run, 2)
    UNROLLED(pair, 2) {
      const Pair x = {__uint_as_float(patch[run][2 * pair]), __uint_as_float(patch[run][2 * pair + 1])};
      fragment[2 * pair + run] = pack_part(x * factor, low);
    }
  return fragment;
}
