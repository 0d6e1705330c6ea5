// The shared memory through which the sums of the warps that multiply reach a team.
#pragma once
#include "operand.cuh"

// A bin holds one tile's sums, still in DEPTH_WARPS parts. Tiles take the BINS in turn.
class Partials {
 public:
  INLINE void init(int readers) {
    UNROLLED(bin, BINS) emptied[bin].init(readers / 32);
  }

  // A writer claims a bin, puts its sums, and announces them. A bin that `is_free` needs no claim.
  INLINE bool is_free(u32 bin, u32 parity) { return emptied[bin].has_ended(parity); }
  INLINE void claim(u32 bin, u32 parity) {
    if constexpr (!ALWAYS_FREE) emptied[bin].wait(parity);
  }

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
    if constexpr (ALWAYS_FREE) return;
    __syncwarp();
    if (threadIdx.x % 32 == 0) emptied[bin].arrive();
  }

  INLINE void take(const ThreadCoord& coord, u32 tile, Pair (&sums)[RECEIVED]) {
    const u32 bin = BINS == TEAMS ? coord.team : tile % BINS;
    wait(bin, TEAM_THREADS);
    UNROLLED(parcel, PARCELS) {
      const Parcel own = sum(bin, coord.column, coord.pair, parcel);
      UNROLLED(n, PARCEL_PAIRS) sums[parcel * PARCEL_PAIRS + n] = own[n];
    }
    release(bin);
  }

 private:
  // In a cluster, every warp waits for the packets that its own block made of a tile's last sums.
  static constexpr bool ALWAYS_FREE = CLUSTERED && TILES <= TEAMS;

  // Sequences are skewed so that neither the writers, four sequences at a time, nor the readers meet in a bank.
  static constexpr int ROW_PAIRS = round_up(ROW_WARPS * STRIPS * 8, 16), ODD = ROW_PAIRS + 8, TWO = 2 * ROW_PAIRS + 20;
  INLINE static u32 start_of(u32 column) { return column / 2 * TWO + column % 2 * ODD; }

  alignas(16) Pair parts[BINS][DEPTH_WARPS][4 * TWO];
  Barrier emptied[BINS];
};
