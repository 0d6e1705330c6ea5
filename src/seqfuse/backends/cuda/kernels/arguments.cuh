// What a launch of a time loop is told. recurrence/launch.py has the same records.
#pragma once
#include "rows.cuh"
#include "weights.cuh"

struct Sweep {
  const Real* bias_ih;
  const Real* bias_hh;
  Real* gates;           // [R, slots, PITCH]: the tape, or the input gates alone
  Real* output;          // [R, output_stride]; backward: its gradient, with rows of PITCH
  Real* gate_gradients;  // [R, gradient_rows, PITCH], one for each slot; it may be the tape
  float* totals;         // [groups, TEAMS, width, SLOTS + VECTORS, PITCH]: gradients summed over the steps
  const float* mask;     // [B, HIDDEN]: recurrent dropout
  const u8* keep;        // [R, HIDDEN]: dropout on the output
  alignas(8) u32 reverse;
  const void* first[STATES];  // [B, HIDDEN]: the initial state; backward: the gradient of the final one
  void* last[STATES];         // [B, HIDDEN]: the final state; backward: the gradient of the initial one
  const Real* vectors[at_least_one(VECTORS)];
};

struct Arguments {
  Sequences sequences;
  alignas(8) u32 width;  // sequences in a tile
  alignas(8) u32 tiles;  // in a group; at most TILES
  alignas(8) u32 output_stride;
  alignas(8) u32 float_states;  // are `first` and `last` float32, whatever Real is?
  alignas(8) u32 gradient_rows;
  alignas(8) float keep_scale;
  const u8* large;  // [B], if another kernel shares the batch: those that belong to the one with two PARTS
  void* channels;   // wide.cu's, zeroed
  // The matrix of each product, or its fragments [products, BLOCKS].
  Choose<IN_PLACE, const Real* [2 * SWEEPS], const Fragments*>::Type weights;
  Sweep sweeps[SWEEPS];

  // Of this block's group. In a packed batch, it ends with its first sequence.
  INLINE u32 steps() const { return PACKED ? sequences.lengths[blockIdx.y * tiles * width] : sequences.steps; }

  INLINE bool serves(u32 sequence) const { return !SCALED || BACKWARD || !large || large[sequence] == (PARTS > 1); }

  // Whether this block's group has no sequence to serve. By a warp.
  INLINE bool idle() const {
    if (PARTS == 1 || BACKWARD || !large) return false;
    const u32 first = blockIdx.y * tiles * width, end = min(first + tiles * width, sequences.batch);
    bool busy = false;
    for (u32 sequence = first + threadIdx.x % 32; sequence < end; sequence += 32) busy |= large[sequence];
    return !__any_sync(ALL_LANES, busy);
  }
};
