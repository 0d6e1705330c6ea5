// The warps that multiply, each with operands of its own in registers.
#pragma once
#include "partials.cuh"

using ProductMemory = Overflow;

// With one set of registers and other tiles to come, the next packets are asked for as soon as the last mma has them.
constexpr bool ASKS_SOON = EARLY == 0 && TILES_PER_MMA == 1 && TILES > 2;

// The life of a warp that multiplies. `source.ask(turn, packets)` may start to load a tile's operand, and
// `source.take(turn, packets)` completes it.
template <class Source>
INLINE void multiply(const Arguments& args, const Source& source, ProductMemory& memory, Partials& partials,
                     int readers) {
  u32 place = Partials::first_place(Lane());
  settle(place);
  const Weights weights(args, memory);
  Turn turn = {0, 0}, coming = turn;
  u32 parities = ~0u;
  const u32 steps = args.steps();

  // Sets of registers take turns, since a copy from one to another would have to wait for its load.
  constexpr int SETS = EARLY + 1;
  Packet packets[SETS][TILES_PER_MMA][PIECES];
  const auto ask = [&](int set) {
    UNROLLED(i, TILES_PER_MMA) source.ask({coming.step, coming.tile + i}, packets[set][i]);
    coming = coming.next(0, TILES_PER_MMA, args.tiles);
  };
  UNROLLED(set, at_least_one(EARLY)) ask(set);

  const auto run = [&](auto constant) {
    constexpr int set = decltype(constant)::VALUE;
    const u32 bin = turn.tile % TEAMS;
    // A tile's own bin is long since free, and is claimed before the wait. A shared one may still be being read, and is
    // claimed as late as can be. That wait would hold back loads that are asked for soon, so a test tries to spare it.
    const auto claim = [&] {
      UNROLLED(i, TILES_PER_MMA) partials.claim(bin + i, parities >> bin & 1);
    };
    if constexpr (TILES <= TEAMS) claim();
    UNROLLED(i, TILES_PER_MMA) source.take({turn.step, turn.tile + i}, packets[set][i]);
    if constexpr (EARLY > 0) ask((set + EARLY) % SETS);
    const Tiles tiles(packets[set], args);
    if constexpr (TILES_PER_MMA > 1) ask(set);
    const bool is_free = TILES <= TEAMS || (ASKS_SOON && partials.is_free(bin, parities >> bin & 1));
    const auto put = [&](int tile, int s, int rows, const auto& sums) {
      if (tile == 0 && s == 0 && rows == 0 && !is_free) claim();
      partials.put(bin + tile, place, s, rows, sums);
    };
    tiles.times(weights, put, [&] {
      if constexpr (ASKS_SOON) ask(set);
    });
    UNROLLED(i, TILES_PER_MMA) partials.announce(bin + i, readers);
    // Packets that are asked for before they are written cost a second trip through L2, and slow the writes down.
    // Those of a narrow tile come sooner.
    if (PAUSE && (LAYERS == 1 || blockIdx.z < LAYERS)) pause(args.width > 4 ? PAUSE : PAUSE * 4 / 5);
    if constexpr (EARLY == 0 && TILES_PER_MMA == 1 && !ASKS_SOON) ask(set);
    parities ^= 1 << bin;
    turn = turn.next(0, TILES_PER_MMA, args.tiles);
    return turn.step < steps;
  };
  static_assert(SETS <= 3);
  while (run(Constant<0>()) && (SETS < 2 || run(Constant<1 % SETS>())) && (SETS < 3 || run(Constant<2 % SETS>()))) {
  }
}
