// How the work is divided. docs/architecture.md draws the picture.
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

// For each unit, a step sends h and receives the gates. Backward, it sends the gates' gradients and receives that of h.
constexpr int SENT = BACKWARD ? GATES : 1;
constexpr int RECEIVED = BACKWARD ? 1 : GATES;

constexpr int PRODUCT_WARPS = ROW_WARPS * DEPTH_WARPS, PRODUCT_THREADS = PRODUCT_WARPS * 32;
constexpr int TEAM_THREADS = UNITS / 2 * 8;
constexpr int CELL_THREADS = TEAMS * TEAM_THREADS;

// Loads return in the order that they were issued, so one that misses L2 would hold up the wide path's packets behind
// it. With no other tile to fill that time, a team's inputs are brought into L2 so many steps before it fetches them.
constexpr u32 PREFETCHED_STEPS = !CLUSTERED && TILES == 1 ? 4 : 0;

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
struct ThreadCoord {
  u32 thread, team, index;
  u32 column;  // its sequence within a tile
  u32 pair;    // its two units within the block
  u32 unit;    // the first of them within the layer

  // `warp` counts from the first that does not multiply.
  INLINE explicit ThreadCoord(u32 warp)
      : thread(warp * 32 + threadIdx.x % 32),
        team(TEAMS > 1 || CELL_THREADS % 128 ? warp / (TEAM_THREADS / 32) : 0),
        index(thread - team * TEAM_THREADS),
        column(index / (UNITS / 2)),
        pair(index % (UNITS / 2)),
        unit(blockIdx.x * UNITS + 2 * pair) {}

  INLINE bool has_work(u32 tiles) const { return team < min(u32{TEAMS}, tiles); }
  INLINE bool has_unit(int i) const { return BLOCKS * UNITS == HIDDEN || unit + i < HIDDEN; }
  INLINE bool in_pitch() const { return BLOCKS * UNITS == PITCH || unit < PITCH; }

  // This thread's units of a row of HIDDEN, which may start anywhere. Units past its end read as zero.
  template <class T>
  INLINE Pair read(const T* row) const {
    return {has_unit(0) ? load(row + unit) : 0.0f, has_unit(1) ? load(row + unit + 1) : 0.0f};
  }

  template <class T>
  INLINE void write(T* row, Pair x) const {
    UNROLLED(i, 2)
      if (has_unit(i)) store(row + unit + i, x[i]);
  }
};
