// What takes the place of product.cuh for many sequences on Hopper: two warpgroups multiply four tiles at a time,
// which takes their instruction little longer than two would.
//
// Each of the eight warps fetches one sequence of each tile into shared memory, where all of them read it. So a packet
// leaves L2 once for a block, and a warp runs along the whole inner axis, which leaves no partial sums to add up.
#pragma once
#include "partials.cuh"

static_assert(!BACKWARD && ROW_WARPS == 8 && DEPTH_WARPS == 1 && STRIPS == 1 && HELD == FRAGMENTS && BINS == 4);

struct alignas(1024) Stage {
  Packet packets[4 * LOADS][BINS][64];  // as `swizzled_operand` describes
  Pair scales[BINS][4];                 // of each sequence
};

// Two stages are enough: a warp fills one again after a barrier that no warp reaches before it has multiplied.
struct ProductMemory {
  Stage stages[2];
  Overflow overflow;
};

// A stage is fetched in two halves of two tiles, since the sums leave registers for only one half. Where scales need
// those too, both halves wait for the end of the product.
using HalfStage = Packet[2 * LOADS];
constexpr bool ASKS_BEFORE_PRODUCT = !SCALED;

INLINE void fill(Stage& stage, int first_tile, const HalfStage& packets) {
  const u32 lane = threadIdx.x % 32, column = threadIdx.x / 32;
  UNROLLED(n, 2) {
    Packet own[LOADS];
    UNROLLED(i, LOADS) own[i] = packets[n * LOADS + i];
    const float scale = align_scales<32>(own);
    const int tile = first_tile + n;
    if (SCALED && lane == 0) stage.scales[tile][column / 2][column % 2] = scale;
    UNROLLED(i, LOADS) stage.packets[4 * i + lane / 8][tile][8 * column + (lane % 8 ^ column)] = own[i];
  }
}

INLINE void times(const Weights& weights, const Stage& stage, float (&sums)[BINS][4]) {
  const u64 operand = swizzled_operand(stage.packets);
  begin_warpgroup_mmas();
  UNROLLED(k, FRAGMENTS) {
    const u32 packet = k / 4 * BINS * 64 + k % 4 * 2;
    warpgroup_mma<BFLOAT>(sums, weights.fragment(k / 2, k % 2, 0), operand + packet, k > 0);
  }
  await_warpgroup_mmas();
  UNROLLED(i, 4 * BINS) settle(sums[i / 4][i % 4]);
}

template <class Source>
INLINE void multiply(const Arguments& args, const Source& source, ProductMemory& memory, Partials& partials,
                     int readers) {
  u32 place = Partials::first_place(Lane());
  settle(place);
  const Weights weights(args, memory.overflow);
  HalfStage packets[2];
  Turn turn = {0, 0};
  const auto ask = [&](int half) { source.ask({turn.step, turn.tile + 2 * half}, packets[half]); };
  const auto fetch = [&](Stage& stage, bool asked) {
    if (!asked) ask(0);
    ask(1);
    UNROLLED(half, 2) {
      source.take({turn.step, turn.tile + 2 * half}, packets[half]);
      fill(stage, 2 * half, packets[half]);
    }
    show_to_tensor_cores();
  };
  fetch(memory.stages[0], false);

  // The assembler puts loads off until after the product unless a barrier follows them, and waits for them too soon
  // unless they are taken in the same round of the loop.
  const u32 steps = args.steps();
  const auto run = [&](auto constant) {
    constexpr int parity = decltype(constant)::VALUE;
    const Stage& stage = memory.stages[parity];
    turn = turn.next(0, BINS, args.tiles);
    if constexpr (ASKS_BEFORE_PRODUCT) ask(0);
    wait_at(1 + BINS, PRODUCT_THREADS);

    float sums[BINS][4];
    times(weights, stage, sums);
    UNROLLED(tile, BINS) {
      const Pair scales = SCALED ? stage.scales[tile][threadIdx.x % 4] * both(weights.scale) : both(1.0f);
      partials.claim(tile, !parity);
      UNROLLED(s, 2) partials.put(tile, place, s, 0, Pair{sums[tile][s], sums[tile][2 + s]} * both(scales[s]));
      partials.announce(tile, readers);
    }
    if (turn.step == steps) return false;
    fetch(memory.stages[!parity], ASKS_BEFORE_PRODUCT);
    return true;
  };
  while (run(Constant<0>()) && run(Constant<1>())) {
  }
}
