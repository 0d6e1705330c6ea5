// The warps that multiply, and the shared memory through which their sums reach a team.
#pragma once
#include "operand.cuh"

// A bin for each team, with one tile's sums, still in DEPTH_WARPS parts.
class Partials {
 public:
  INLINE void init(int readers) {
    UNROLLED(bin, TEAMS) emptied[bin].init(readers / 32);
  }

  // A writer claims a bin, puts its sums, and announces them.
  INLINE void claim(u32 bin, u32 parity) { emptied[bin].wait(parity); }

  INLINE static u32 first_place(const Lane& lane) {
    return lane.depth_warp * 4 * TWO + start_of(Tiles::first_column(lane)) + Tiles::first_row(lane) / 2;
  }

  template <class Sums>
  INLINE void put(u32 bin, u32 first, int s, int rows, const Sums& sums) {
    *reinterpret_cast<Sums*>(parts[bin][0] + first + s * ODD + rows / 2) = sums;
  }

  INLINE void announce(u32 bin, int readers) { arrive_at(1 + bin, PRODUCT_THREADS + readers); }

  // A reader waits, takes its sums, and releases the bin.
  INLINE void wait(u32 bin, int readers) const { wait_at(1 + bin, PRODUCT_THREADS + readers); }

  INLINE Parcel sum(u32 bin, u32 column, u32 pair, u32 parcel) const {
    const Pair* first = parts[bin][0] + start_of(column) + pair * PARCEL_PAIRS;
    Parcel terms[2 * DEPTH_WARPS - 1];  // a tree, leaves first
    UNROLLED(part, DEPTH_WARPS) {
      terms[part] = *reinterpret_cast<const Parcel*>(first + part * 4 * TWO + parcel * (UNITS / 2 * PARCEL_PAIRS));
    }
    UNROLLED(i, DEPTH_WARPS - 1)
      UNROLLED(n, PARCEL_PAIRS) terms[DEPTH_WARPS + i][n] = terms[2 * i][n] + terms[2 * i + 1][n];
    return terms[2 * DEPTH_WARPS - 2];
  }

  INLINE void release(u32 bin) {
    __syncwarp();
    if (threadIdx.x % 32 == 0) emptied[bin].arrive();
  }

  INLINE void take(const Seat& seat, Pair (&sums)[RECEIVED]) {
    wait(seat.team, TEAM_THREADS);
    UNROLLED(parcel, PARCELS) {
      const Parcel own = sum(seat.team, seat.column, seat.pair, parcel);
      UNROLLED(n, PARCEL_PAIRS) sums[parcel * PARCEL_PAIRS + n] = own[n];
    }
    release(seat.team);
  }

 private:
  // Sequences are skewed so that neither the writers, four sequences at a time, nor the readers meet in a bank.
  static constexpr int ROW_PAIRS = round_up(ROW_WARPS * STRIPS * 8, 16), ODD = ROW_PAIRS + 8, TWO = 2 * ROW_PAIRS + 20;
  INLINE static u32 start_of(u32 column) { return column / 2 * TWO + column % 2 * ODD; }

  alignas(16) Pair parts[TEAMS][DEPTH_WARPS][4 * TWO];
  Barrier emptied[TEAMS];
};

// The life of a warp that multiplies. `source.ask(turn, packets)` may start to load a tile's operand, and
// `source.take(turn, packets)` completes it.
template <class Source>
INLINE void multiply(const Arguments& args, const Source& source, Overflow& overflow, Partials& partials, int readers) {
  u32 place = Partials::first_place(Lane());
  settle(place);
  const Weights weights(args.fragments[blockIdx.z * BLOCKS + blockIdx.x], overflow);
  Turn turn = {0, 0}, coming = turn;
  u32 parities = ~0u;

  // Sets of registers take turns, since a copy from one to another would have to wait for its load.
  constexpr int SETS = EARLY + 1;
  Packet packets[SETS][GANG][CHUNKS];
  const auto ask = [&](int set) {
    UNROLLED(i, GANG) source.ask({coming.step, coming.tile + i}, packets[set][i]);
    coming = coming.next(0, GANG, args.tiles);
  };
  UNROLLED(set, at_least_one(EARLY)) ask(set);

  const auto run = [&](auto constant) {
    constexpr int set = decltype(constant)::VALUE;
    const u32 bin = turn.tile % TEAMS;
    // A tile's own bin is long since free, and is claimed before the wait. A shared one is still being read, and
    // is claimed as late as can be.
    const auto claim = [&] {
      UNROLLED(i, GANG) partials.claim(bin + i, parities >> bin & 1);
    };
    if constexpr (TILES <= TEAMS) claim();
    UNROLLED(i, GANG) source.take({turn.step, turn.tile + i}, packets[set][i]);
    if constexpr (EARLY > 0) ask((set + EARLY) % SETS);
    const Tiles tiles(packets[set], args);
    if constexpr (GANG > 1) ask(set);
    tiles.times(weights, [&](int tile, int s, int rows, const auto& sums) {
      if (TILES > TEAMS && tile == 0 && s == 0 && rows == 0) claim();
      partials.put(bin + tile, place, s, rows, sums);
    });
    UNROLLED(i, GANG) partials.announce(bin + i, readers);
    if constexpr (EARLY == 0 && GANG == 1) ask(set);
    parities ^= 1 << bin;
    turn = turn.next(0, GANG, args.tiles);
    return turn.step < args.steps;
  };
  static_assert(SETS <= 3);
  while (run(Constant<0>()) && (SETS < 2 || run(Constant<1 % SETS>())) && (SETS < 3 || run(Constant<2 % SETS>()))) {
  }
}
