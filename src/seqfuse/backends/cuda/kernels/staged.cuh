// What takes the place of product.cuh for many sequences on Hopper: two warpgroups multiply two tiles at a time.
//
// Each of the eight warps fetches one sequence of both tiles into shared memory, where all of them read it. So a packet
// leaves L2 once for a block, and a warp runs along the whole inner axis, which leaves no partial sums to add up.
#pragma once
#include "partials.cuh"

static_assert(!BACKWARD && ROW_WARPS == 8 && DEPTH_WARPS == 1 && STRIPS == 1 && HELD == FRAGMENTS && TEAMS == 2);

struct alignas(1024) Stage {
  Packet packets[4 * LOADS][2][64];  // as `swizzled_operand` describes
  Pair scales[2][4];                 // of each sequence
};

// Two stages are enough: a warp fills one again after a barrier that no warp reaches before it has multiplied.
struct ProductMemory {
  Stage stages[2];
  Overflow overflow;
};

INLINE void fill(Stage& stage, const Packet (&packets)[2 * LOADS]) {
  const u32 lane = threadIdx.x % 32, column = threadIdx.x / 32;
  UNROLLED(tile, 2) {
    Packet own[LOADS];
    UNROLLED(i, LOADS) own[i] = packets[tile * LOADS + i];
    const float scale = align_scales<32>(own);
    if (SCALED && lane == 0) stage.scales[tile][column / 2][column % 2] = scale;
    UNROLLED(i, LOADS) stage.packets[4 * i + lane / 8][tile][8 * column + (lane % 8 ^ column)] = own[i];
  }
  show_to_tensor_cores();
}

INLINE void times(const Weights& weights, const Stage& stage, float (&sums)[2][4]) {
  const u64 operand = swizzled_operand(stage.packets);
  begin_warpgroup_mmas();
  UNROLLED(k, FRAGMENTS) {
    const u32 packet = k / 4 * 2 * 64 + k % 4 * 2;
    warpgroup_mma<BFLOAT>(sums, weights.fragment(k / 2, k % 2, 0), operand + packet, k > 0);
  }
  await_warpgroup_mmas();
  UNROLLED(i, 8) settle(sums[i / 4][i % 4]);
}

template <class Source>
INLINE void multiply(const Arguments& args, const Source& source, ProductMemory& memory, Partials& partials,
                     int readers) {
  u32 place = Partials::first_place(Lane());
  settle(place);
  const Weights weights(args, memory.overflow);
  Packet packets[2 * LOADS];
  Turn turn = {0, 0};
  source.ask(turn, packets);
  source.take(turn, packets);
  fill(memory.stages[0], packets);

  // The assembler puts loads off until after the product unless a barrier follows them, and waits for them too soon
  // unless they are taken in the same round of the loop.
  const u32 steps = args.steps();
  const auto run = [&](auto constant) {
    constexpr int parity = decltype(constant)::VALUE;
    const Stage& stage = memory.stages[parity];
    turn = turn.next(0, 2, args.tiles);
    source.ask(turn, packets);
    wait_at(1 + TEAMS, PRODUCT_THREADS);

    float sums[2][4];
    times(weights, stage, sums);
    UNROLLED(tile, 2) {
      const Pair scales = SCALED ? stage.scales[tile][threadIdx.x % 4] * both(weights.scale) : both(1.0f);
      partials.claim(tile, !parity);
      UNROLLED(s, 2) partials.put(tile, place, s, 0, Pair{sums[tile][s], sums[tile][2 + s]} * both(scales[s]));
      partials.announce(tile, readers);
    }
    if (turn.step == steps) return false;
    source.take(turn, packets);
    fill(memory.stages[!parity], packets);
    return true;
  };
  while (run(Constant<0>()) && run(Constant<1>())) {
  }
}
