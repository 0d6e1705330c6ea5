// Where a multiplying warp gets its fragments: from the copy that chain_pack.cu made, or from the weight itself.
//
// Two float16 parts are as large as one float32. So reading such a weight IN_PLACE takes no more loads than a copy
// does: a lane splits the two runs of a patch into that patch's two fragments.
#pragma once
#include "chain_fragments.cuh"
#include "chain_team.cuh"

// A lane's view of a float32 weight that is dense along its depth. Every run starts on 16 bytes, and lies wholly inside
// the weight or wholly outside.
struct Runs {
  const float* first;
  u64 width_stride;
  int depth, width;  // what is left of them from `first` on
  Tiling tiling;

  // The one that stands in for fragment f.
  INLINE Run operator[](u32 f) const {
    const WeightPlace to = tiling.offset(f / 2, f % 2);
    const bool exists = static_cast<int>(to.k) < depth && static_cast<int>(to.n) < width;
    return exists ? stream(reinterpret_cast<const Run*>(first + to.n * width_stride + to.k)) : Run{};
  }
};

// A patch's two runs become its two fragments.
INLINE void split(Words& first, Words& second, float scale) {
  const Patch patch = {first, second};
  first = fragment_of(patch, scale, false), second = fragment_of(patch, scale, true);
}

// Fills a thread's places in shared memory with the fragments from `first_kept` on, and returns the warp's scale.
// All products share one copy of this code, which runs only once and would take long to compile for each.
__attribute__((noinline)) float keep_split(Runs runs, u32 first_kept, u32 count, u32 kept_at) {
  u32 largest = 0;
#pragma unroll 4
  for (u32 f = 0; f < count; ++f) largest = larger_finite(largest, runs[f]);
  const float scale = scale_for(warp_maximum(largest));
#pragma unroll 1
  for (u32 f = first_kept; f < count; f += 2) {
    Words parts[2] = {runs[f], runs[f + 1]};
    split(parts[0], parts[1], scale);
    UNROLLED(part, 2) in_block<Words>(kept_at)[(f + part - first_kept) * THREADS + threadIdx.x] = parts[part];
  }
  return scale;
}

// A warp's fragments. The last IN_SHARED are kept in shared memory, and the others stay in L2. The first EARLY move
// into registers while the block waits for its operand.
template <class P>
class Weights {
  static constexpr int COUNT = P::CHUNKS * 2 * P::STRIPS * P::PARTS;
  static constexpr int TOGETHER = P::IN_PLACE ? 2 : 1;  // either fragment of a patch needs both its runs
  static constexpr int IN_L2 = round_up(COUNT - P::IN_SHARED, TOGETHER);
  static constexpr u32 KEPT_AT = P::KEPT_AT + 4 * THREADS;  // after the scales
  static_assert(P::EARLY % TOGETHER == 0);

 public:
  INLINE static void keep(const Arguments& args, u32 panel) {
    if constexpr (P::IN_PLACE) {
      scale() = keep_split(source(args, panel), IN_L2, COUNT, KEPT_AT);
    } else {
#pragma unroll 8
      for (int f = IN_L2; f < COUNT; ++f) kept(f) = packed(args, panel)[32 * f + threadIdx.x % 32];
      scale() = __uint_as_float(packed(args, panel)[32 * COUNT][0]);
    }
  }

  // Only starts the loads. `split_early` must follow. In place, the two halves of a chunk share their cache lines.
  INLINE Weights(const Arguments& args, u32 panel) : stored(source(args, panel)) {
    constexpr int OF_HALF = P::STRIPS * P::PARTS;
    UNROLLED(n, round_up(P::EARLY, 2 * OF_HALF)) {
      const int f = P::IN_PLACE ? n / (2 * OF_HALF) * 2 * OF_HALF + n % 2 * OF_HALF + n / 2 % OF_HALF : n;
      if (f < P::EARLY) early[f] = fetch(f);
    }
  }

  INLINE void split_early() {
    if constexpr (P::IN_PLACE)
      UNROLLED(patch, (P::EARLY < IN_L2 ? P::EARLY : IN_L2) / 2) {
        split(early[2 * patch], early[2 * patch + 1], scale());
        UNROLLED(w, 8) settle(early[2 * patch + w / 4][w % 4]);  // or it could be put off until the operand has come
      }
  }

  // A patch's fragments.
  INLINE void get(Words (&parts)[P::PARTS], int chunk, int half, int strip) const {
    const int f = ((chunk * 2 + half) * P::STRIPS + strip) * P::PARTS;
    UNROLLED(part, P::PARTS) parts[part] = f + part < P::EARLY ? early[f + part] : fetch(f + part);
    if constexpr (P::IN_PLACE)
      if (f >= P::EARLY && f < IN_L2) split(parts[0], parts[1], scale());
  }

  INLINE static float& scale() { return in_block<float>(P::KEPT_AT)[threadIdx.x]; }

 private:
  INLINE static const Words* packed(const Arguments& args, u32 panel) {
    return reinterpret_cast<const Words*>(args.fragments + P::FRAGMENTS_AT) +
           (panel * PRODUCT_WARPS + threadIdx.x / 32) * u64{32 * COUNT + 1};
  }

  // A size that the panels fill exactly stays a constant, so that no load has to test it.
  INLINE static auto source(const Arguments& args, u32 panel) {
    if constexpr (P::IN_PLACE) {
      const Tiling tiling = {P::SLICES, P::ACROSS, P::SPLITS, P::CHUNKS, P::STRIPS};
      const auto [head, k, n] = tiling.first(panel, threadIdx.x / 32);
      const int depth = P::DEPTH - (P::DEPTH % (P::SPLITS * P::CHUNKS * 32) ? k : 0);
      const int width = P::WIDTH - (P::WIDTH % (PRODUCT_WARPS / P::SPLITS * P::STRIPS * 16) ? n : 0);
      const float* weight = tensor<const float>(args, P::TENSOR) + P::OFFSET;
      return Runs{weight + head * P::HEAD_STRIDE + n * P::WIDTH_STRIDE + k, P::WIDTH_STRIDE, depth, width, tiling};
    } else {
      return packed(args, panel) + threadIdx.x % 32;
    }
  }

  INLINE static Words& kept(int f) { return in_block<Words>(KEPT_AT)[(f - IN_L2) * THREADS + threadIdx.x]; }
  INLINE Words fetch(int f) const { return f < IN_L2 ? stored[P::IN_PLACE ? f : 32 * f] : kept(f); }

  typename Choose<P::IN_PLACE, Runs, const Words*>::Type stored;
  Words early[P::EARLY];
};
