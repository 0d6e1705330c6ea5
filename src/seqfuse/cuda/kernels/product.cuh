// The warps that multiply, and the shared memory through which their sums reach a team.
#pragma once
#include "weights.cuh"

// One tile's sums for each team, still in DEPTH_WARPS parts.
class Partials {
 public:
  INLINE void init(int readers) { UNROLLED(team, TEAMS) emptied[team].init(readers / 32); }

  INLINE void put(int team, u32 parity, int readers, const Lane& lane, const Pair (&sums)[STRIPS][2]) {
    emptied[team].wait(parity);
    UNROLLED(strip, STRIPS) UNROLLED(s, 2) {
      parts[team][lane.depth_warp][place(2 * lane.q + s, lane.first_row) + strip * 8] = sums[strip][s];
    }
    arrive_at(1 + team, PRODUCT_THREADS + readers);
  }

  // A reader waits, takes its sums, and releases.
  INLINE void wait(int team, int readers) const { wait_at(1 + team, PRODUCT_THREADS + readers); }

  INLINE Pair sum(int team, int column, int row) const {
    Pair terms[2 * DEPTH_WARPS - 1];  // a tree, leaves first
    UNROLLED(part, DEPTH_WARPS) terms[part] = parts[team][part][place(column, row)];
    UNROLLED(i, DEPTH_WARPS - 1) terms[DEPTH_WARPS + i] = terms[2 * i] + terms[2 * i + 1];
    return terms[2 * DEPTH_WARPS - 2];
  }

  INLINE void release(int team) {
    __syncwarp();
    if (threadIdx.x % 32 == 0) emptied[team].arrive();
  }

  INLINE void take(const Seat& seat, Pair (&sums)[RECEIVED]) {
    wait(seat.team, TEAM_THREADS);
    UNROLLED(n, RECEIVED) sums[n] = sum(seat.team, seat.column, n * UNITS + seat.block_unit);
    release(seat.team);
  }

 private:
  // Sequences are skewed so that neither the writers, four sequences at a time, nor the readers meet in a bank.
  static constexpr int ROW_PAIRS = round_up(ROW_WARPS * STRIPS * 8, 16), ODD = ROW_PAIRS + 8, TWO = 2 * ROW_PAIRS + 20;
  INLINE static int place(int column, int row) { return column / 2 * TWO + column % 2 * ODD + row / 2; }

  Pair parts[TEAMS][DEPTH_WARPS][4 * TWO];
  Barrier emptied[TEAMS];
};

// The life of a warp that multiplies. `source.take(turn, packets)` waits for a tile's operand.
template <class Source>
INLINE void multiply(const Arguments& args, const Real* matrix, Source source, Overflow& overflow, Partials& partials, int readers) {
  const Lane lane;
  const Weights weights(matrix, lane, overflow);
  const int steps = args.steps, tiles = args.tiles;
  u32 parities = ~0u;
  for (Turn turn = {0, 0}; turn.step < steps; turn = turn.next(0, 1, tiles)) {
    Packet packets[CHUNKS];
    Pair sums[STRIPS][2];
    source.take(turn, packets);
    weights.times(packets, sums);
    const int team = static_cast<u32>(turn.tile) % TEAMS;
    partials.put(team, parities >> team & 1, readers, lane, sums);
    parities ^= 1 << team;
  }
}
