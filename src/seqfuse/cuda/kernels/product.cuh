// The warps that multiply, and the shared memory through which their sums reach a team.
#pragma once
#include "arguments.cuh"

// One tile's sums for each team, still in DEPTH_WARPS parts.
class Partials {
 public:
  INLINE void init(int readers) { UNROLLED(team, TEAMS) emptied[team].init(readers / 32); }

  // A writer claims, puts its sums, and announces them.
  INLINE void claim(u32 team, u32 parity) { emptied[team].wait(parity); }

  INLINE void put(u32 team, const Lane& lane, int strip, int s, const Vector<Pair, TWINS>& sums) {
    Pair* first = parts[team][lane.depth_warp] + lane.q * TWO + lane.row(0) / 2;
    *reinterpret_cast<Vector<Pair, TWINS>*>(first + s * ODD + strip * 8) = sums;
  }

  INLINE void announce(u32 team, int readers) { arrive_at(1 + team, PRODUCT_THREADS + readers); }

  // A reader waits, takes its sums, and releases.
  INLINE void wait(u32 team, int readers) const { wait_at(1 + team, PRODUCT_THREADS + readers); }

  INLINE Parcel sum(u32 team, u32 column, u32 pair, u32 parcel) const {
    const Pair* first = parts[team][0] + column / 2 * TWO + column % 2 * ODD + pair * PARCEL_PAIRS;
    Parcel terms[2 * DEPTH_WARPS - 1];  // a tree, leaves first
    UNROLLED(part, DEPTH_WARPS) {
      terms[part] = *reinterpret_cast<const Parcel*>(first + part * 4 * TWO + parcel * (UNITS / 2 * PARCEL_PAIRS));
    }
    UNROLLED(i, DEPTH_WARPS - 1) UNROLLED(n, PARCEL_PAIRS) terms[DEPTH_WARPS + i][n] = terms[2 * i][n] + terms[2 * i + 1][n];
    return terms[2 * DEPTH_WARPS - 2];
  }

  INLINE void release(u32 team) {
    __syncwarp();
    if (threadIdx.x % 32 == 0) emptied[team].arrive();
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

  alignas(16) Pair parts[TEAMS][DEPTH_WARPS][4 * TWO];
  Barrier emptied[TEAMS];
};

// The life of a warp that multiplies. `source.ask(turn, packets)` may start to load a tile's operand, and
// `source.take(turn, packets)` completes it.
template <class Source>
INLINE void multiply(const Arguments& args, const Source& source, Overflow& overflow, Partials& partials, int readers) {
  const Lane lane;
  const Weights weights(args.fragments[blockIdx.z * BLOCKS + blockIdx.x], overflow);
  Turn turn = {0, 0}, coming = turn;
  u32 parities = ~0u;

  // Sets of registers take turns, since a copy from one to another would have to wait for its load.
  constexpr int SETS = EARLY + 1;
  Packet packets[SETS][CHUNKS];
  const auto ask = [&](int set) { source.ask(coming, packets[set]), coming = coming.next(0, 1, args.tiles); };
  UNROLLED(set, at_least_one(EARLY)) ask(set);

  for (;;) UNROLLED(set, SETS) {
    const u32 team = turn.tile % TEAMS, parity = parities >> team & 1;
    if constexpr (TILES <= TEAMS) partials.claim(team, parity);  // long since free: there is no need to put it off
    source.take(turn, packets[set]);
    if constexpr (EARLY > 0) ask((set + EARLY) % SETS);
    weights.times(packets[set], [&](int strip, int s, const Vector<Pair, TWINS>& sums) {
      if (TILES > TEAMS && strip == 0 && s == 0) partials.claim(team, parity);
      partials.put(team, lane, strip, s, sums);
    });
    partials.announce(team, readers);
    if constexpr (EARLY == 0) ask(set);
    parities ^= 1 << team;
    turn = turn.next(0, 1, args.tiles);
    if (turn.step == args.steps) return;
  }
}
