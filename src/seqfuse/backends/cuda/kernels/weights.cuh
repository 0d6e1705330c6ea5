// The fragments that a warp keeps for the whole sequence, from the matrix IN_PLACE or from a packed copy.
#pragma once
#include "fragments.cuh"

// An mma's operand must lie in neighbouring registers. If its words are mere copies from elsewhere, the assembler
// gathers them anew for every mma. So they are computed, with a zero that it cannot see through.
template <class Args>
INLINE u32 fresh(u32 word, const Args& args) {
  return word | args.sequences.steps >> 31;
}

struct Overflow {
  Words fragments[at_least_one((FRAGMENTS - HELD) * PRODUCT_THREADS)];
};

class Weights {
 public:
  float scale = 1.0f;

  template <class Args>
  INLINE Weights(const Args& args, Overflow& shared) : overflow(shared.fragments + threadIdx.x) {
    if constexpr (IN_PLACE) gather(args, args.weights[blockIdx.z]);
    else copy(args.weights[blockIdx.z * BLOCKS + blockIdx.x]);
  }

  INLINE Words fragment(int piece, int half, int strip) const {
    const int i = fragment_index(piece, half, strip);
    return i < HELD ? held[i] : overflow[(i - HELD) * PRODUCT_THREADS];
  }

 private:
  INLINE void copy(const Fragments& packed) {
    scale = packed.scales[threadIdx.x];
    UNROLLED(i, FRAGMENTS - HELD) copy_async(overflow + i * PRODUCT_THREADS, &packed.words[HELD + i][threadIdx.x]);
    commit_copies();
    UNROLLED(i, HELD) held[i] = packed.words[i][threadIdx.x];
    wait_for_copies<0>();
  }

  // From the last chunk on, so that the fragments for shared memory pass through registers that are still free.
  template <class Args>
  INLINE void gather(const Args& args, const Real* matrix) {
    UNROLLED(n, STRIPS * CHUNKS) {
      const int chunk = CHUNKS - 1 - n / STRIPS, strip = n % STRIPS;
      const auto halves = fragments_of(read_patch(matrix, Lane(), strip, chunk));
      UNROLLED(half, 2) {
        const int i = fragment_index(chunk, half, strip);
        if (i >= HELD) overflow[(i - HELD) * PRODUCT_THREADS] = halves[half];
        else
          UNROLLED(w, 4) held[i][w] = fresh(halves[half][w], args);
      }
    }
  }

  Words held[at_least_one(HELD)];
  Words* overflow;
};
