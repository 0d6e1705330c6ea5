// What takes the place of product.cuh for many sequences on Hopper: warpgroups multiply STAGED tiles at a time.
//
// Each of the eight warps fetches one sequence of every tile into shared memory, where all of them read it. So a packet
// leaves L2 once for a block, and a warp can run along the whole inner axis, which leaves far fewer partial sums.
#pragma once
#include "partials.cuh"

static_assert(PRODUCT_WARPS == 8 && HELD == FRAGMENTS && STAGED % TEAMS == 0 && (DEPTH_WARPS == 1 || CHUNKS % 2 == 0));

struct alignas(1024) Stage {
  Packet packets[4 * LOADS][STAGED][64];  // as `swizzled_operand` describes
  Pair scales[STAGED][4];                 // of each sequence
};

// Two stages are enough: a warp fills one again after a barrier that no warp reaches before it has multiplied.
struct ProductMemory {
  Stage stages[2];
  Overflow overflow;
};

INLINE void fill(Stage& stage, const Packet (&packets)[STAGED * LOADS]) {
  const u32 lane = threadIdx.x % 32, column = threadIdx.x / 32;
  UNROLLED(tile, STAGED) {
    Packet own[LOADS];
    UNROLLED(i, LOADS) own[i] = packets[tile * LOADS + i];
    const float scale = align_scales<32>(own);
    if (SCALED && lane == 0) stage.scales[tile][column / 2][column % 2] = scale;
    UNROLLED(i, LOADS) stage.packets[4 * i + lane / 8][tile][8 * column + (lane % 8 ^ column)] = own[i];
  }
  show_to_tensor_cores();
}

INLINE void times(const Weights& weights, const Stage& stage, u32 depth_warp, float (&sums)[STRIPS][4 * STAGED]) {
  const u64 operand = swizzled_operand(stage.packets[depth_warp * CHUNKS / 2]);
  begin_warpgroup_mmas();
  UNROLLED(k, 2 * CHUNKS)
    UNROLLED(strip, STRIPS) {
      const u32 packet = k / 4 * STAGED * 64 + k % 4 * 2;
      warpgroup_mma<BFLOAT, STAGED>(sums[strip], weights.fragment(k / 2, k % 2, strip), operand + packet, k > 0);
    }
  await_warpgroup_mmas();
  UNROLLED(strip, STRIPS)
    UNROLLED(i, 4 * STAGED) settle(sums[strip][i]);
}

// Hands each tile's sums to its team. `count` turns came before this one.
INLINE void deliver(Partials& partials, u32 count, const float (&sums)[STRIPS][4 * STAGED], const Stage& stage,
                    float weight_scale, int readers) {
  UNROLLED(tile, STAGED) {
    const u32 bin = tile % TEAMS, uses = count * (STAGED / TEAMS) + tile / TEAMS;
    const Pair scales = SCALED ? stage.scales[tile][threadIdx.x % 4] * both(weight_scale) : both(1.0f);
    partials.claim(bin, ~uses & 1);
    UNROLLED(twins, STRIPS / TWINS)
      UNROLLED(s, 2) {
        Vector<Pair, TWINS> rows;
        UNROLLED(twin, TWINS)
          UNROLLED(row, 2) rows[twin][row] = sums[twins * TWINS + twin][4 * tile + 2 * row + s] * scales[s];
        partials.put(bin, Partials::first_place(Lane()), s, twins * TWINS * 16, rows);
      }
    partials.announce(bin, readers);
  }
}

template <class Source>
INLINE void multiply(const Arguments& args, const Source& source, ProductMemory& memory, Partials& partials,
                     int readers) {
  const u32 depth_warp = warp_index() / ROW_WARPS;
  const Weights weights(args.fragments[blockIdx.z * BLOCKS + blockIdx.x], memory.overflow);
  Packet packets[STAGED * LOADS];
  source.ask({0, 0}, packets);
  u32 count = 0;
  for (Turn turn = {0, 0}; turn.step < args.steps; ++count) {
    Stage& stage = memory.stages[count % 2];
    source.take(turn, packets);
    fill(stage, packets);
    turn = turn.next(0, STAGED, args.tiles);
    if constexpr (EARLY) source.ask(turn, packets);  // ahead of the barrier, or the assembler puts the loads off
    wait_at(1 + TEAMS, PRODUCT_THREADS);

    float sums[STRIPS][4 * STAGED];
    times(weights, stage, depth_warp, sums);
    deliver(partials, count, sums, stage, weights.scale, readers);
    if constexpr (!EARLY) source.ask(turn, packets);
  }
}
