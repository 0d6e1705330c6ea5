// How the work is divided, and what a launch is told. docs/architecture.md draws the picture.
//
// BLOCKS blocks run one sweep (one direction of one layer) for a group of sequences, and each owns UNITS units.
// The group is cut into tiles of up to 8 sequences, the width of one mma. Tiles do not depend on each other, so while
// one is on its way between blocks, the next is being multiplied.
//
// A block's first warps hold weights and multiply. Behind them, teams of warps apply the cell: each team takes every
// TEAMS-th tile, and each of its threads two units of one sequence.
#pragma once
#include "config.cuh"  // generated: the cell's sizes and the tiling
#include "numbers.cuh"

constexpr int PITCH = round_up(HIDDEN, 8);
constexpr int TAPE_ROWS = SLOTS + STATES;
constexpr int GRADIENT_ROWS = SLOTS > GATES ? 2 * GATES : GATES;

// For each unit, a step sends h and receives the gates. Backward, it sends the gates' gradients and receives that of h.
constexpr int SENT = BACKWARD ? GATES : 1;
constexpr int RECEIVED = BACKWARD ? 1 : GATES;

constexpr int PRODUCT_WARPS = ROW_WARPS * DEPTH_WARPS, PRODUCT_THREADS = PRODUCT_WARPS * 32;
constexpr int TEAM_THREADS = UNITS / 2 * 8;
constexpr int CELL_THREADS = TEAMS * TEAM_THREADS;

struct Sweep {
  const Real* weight_hh;
  const Real* feed_weight;  // in a wavefront: the weight_ih between this sweep and the one that feeds it
  const Real* bias_ih;
  const Real* bias_hh;
  Real* gates;                // [T, B, rows, PITCH]: the tape, or the input gates alone
  Real* output;               // [T, B, output_stride]; backward: its gradient, with rows of PITCH
  Real* gate_gradients;       // [T, B, GRADIENT_ROWS, PITCH]
  float* totals;              // [groups, TEAMS, width, SLOTS + VECTORS, PITCH]: gradients summed over the steps
  const float* mask;          // [B, HIDDEN]: recurrent dropout
  const u8* keep;             // [T, B, HIDDEN]: dropout on the output
  alignas(8) u32 reverse;
  const void* first[STATES];  // [B, HIDDEN]: the initial state; backward: the gradient of the final one
  void* last[STATES];         // [B, HIDDEN]: the final state; backward: the gradient of the initial one
  const Real* vectors[at_least_one(VECTORS)];
};

struct Arguments {
  alignas(8) u32 steps;  // steps * batch fits 32 bits too
  alignas(8) u32 batch;
  alignas(8) u32 width;  // sequences in a tile
  alignas(8) u32 tiles;  // in a group; at most TILES
  alignas(8) u32 output_stride;
  alignas(8) u32 float_states;  // are `first` and `last` float32, whatever Real is?
  alignas(8) float keep_scale;
  const int* lengths;
  const u8* reset;  // [T, B]
  void* channels;   // wide.cu's, zeroed
  Sweep sweeps[SWEEPS];
};

// One step of one tile. Steps count in the order that they are run, whichever way that is in time.
struct Turn {
  u32 step, tile;

  INLINE Turn next(u32 first_tile, u32 stride, u32 tiles) const {
    return TILES > stride && tile + stride < tiles ? Turn{step, tile + stride} : Turn{step + 1, first_tile};
  }
};

// Taken from one lane, so that the compiler knows that a branch on it does not split a warp.
INLINE u32 warp_index() { return __shfl_sync(ALL_LANES, threadIdx.x / 32, 0); }

// Where a thread sits in a team.
struct Seat {
  u32 thread, team, index;
  u32 column;      // its sequence within a tile
  u32 pair;        // its two units within the block
  u32 unit;        // the first of them within the layer

  // `warp` counts from the first that does not multiply.
  INLINE explicit Seat(u32 warp)
      : thread(warp * 32 + threadIdx.x % 32),
        team(TEAMS > 1 || CELL_THREADS % 128 ? warp / (TEAM_THREADS / 32) : 0),
        index(thread - team * TEAM_THREADS),
        column(index / (UNITS / 2)),
        pair(index % (UNITS / 2)),
        unit(blockIdx.x * UNITS + 2 * pair) {}

  INLINE bool has_work(const Arguments& args) const { return team < min(u32{TEAMS}, args.tiles); }
  INLINE bool has_unit(int i) const { return BLOCKS * UNITS == HIDDEN || unit + i < HIDDEN; }
  INLINE bool in_pitch() const { return BLOCKS * UNITS == PITCH || unit < PITCH; }

  // This thread's units of a row of HIDDEN, which may start anywhere. Units past its end read as zero.
  template <class T>
  INLINE Pair read(const T* row) const {
    return {has_unit(0) ? load(row + unit) : 0.0f, has_unit(1) ? load(row + unit + 1) : 0.0f};
  }

  template <class T>
  INLINE void write(T* row, Pair x) const {
    UNROLLED(i, 2) if (has_unit(i)) store(row + unit + i, x[i]);
  }
};
