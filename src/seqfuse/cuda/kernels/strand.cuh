// What the forward and the backward pass have in common: a thread's sequences, and its reads from global memory.
#pragma once
#include "layout.cuh"

using Flags = Vector<bool, 2>;

// What a thread keeps of each of its tiles between turns.
struct Carried {
  Pair state[TILES][STATES][TEAM_THREADS];
  Pair mask[MASKED ? TILES : 1][MASKED ? TEAM_THREADS : 1];
  int length[TILES][TEAM_THREADS];
};

// A thread's two units of one tile's sequence. Tiles may be narrower than a team, and the last may hang over the batch.
struct Strand {
  const Arguments& args;
  const Sweep& sweep;
  const Seat& seat;
  int sequence;
  bool exists;

  INLINE Strand(const Arguments& args, const Sweep& sweep, const Seat& seat, int tile) : args(args), sweep(sweep), seat(seat) {
    const int width = args.width;
    sequence = (blockIdx.y * static_cast<int>(args.tiles) + tile) * width + seat.column;
    exists = seat.column < width && sequence < static_cast<int>(args.batch) && seat.in_pitch();
  }

  INLINE bool reverse() const { return static_cast<int>(sweep.reverse); }
  INLINE int time(int step) const { return reverse() != BACKWARD ? static_cast<int>(args.steps) - 1 - step : step; }

  // Its row in tensors [T, B, ...].
  INLINE u64 row(int t) const { return static_cast<u64>(static_cast<u32>(t)) * static_cast<u32>(args.batch) + static_cast<u32>(sequence); }

  INLINE Flags units_if(bool condition) const { return {condition && seat.has_unit(0), condition && seat.has_unit(1)}; }

  // Whose `reset` stands between time t and the step that follows it in the sweep; 0 if no step follows.
  INLINE int border_after(int t) const { return reverse() ? t : t + 1 < static_cast<int>(args.steps) ? t + 1 : 0; }

  INLINE bool restarts_at_once(int length) const { return RESETS && !reverse() && length > 0 && args.reset[sequence]; }

  INLINE int read_length() const {
    const int steps = args.steps;
    return !exists ? 0 : args.lengths ? min(args.lengths[sequence], steps) : steps;
  }

  INLINE Pair read_mask() const { return exists ? seat.read(sweep.mask + row(0) * HIDDEN) : Pair{}; }

  INLINE Pair read_first(int k, float otherwise) const {
    if (!exists || !sweep.first[k]) return select(units_if(exists), both(otherwise), {});
    if (args.float_states) return seat.read(static_cast<const float*>(sweep.first[k]) + row(0) * HIDDEN);
    return seat.read(static_cast<const Real*>(sweep.first[k]) + row(0) * HIDDEN);
  }

  INLINE void write_last(int k, Pair x) const {
    if (!exists || !sweep.last[k]) return;
    if (args.float_states) seat.write(static_cast<float*>(sweep.last[k]) + row(0) * HIDDEN, x);
    else seat.write(static_cast<Real*>(sweep.last[k]) + row(0) * HIDDEN, x);
  }
};

// Forward, a turn reads its input gates. Backward, it reads its row of the tape and then the output's gradient.
constexpr int FETCHED = BACKWARD ? TAPE_ROWS + 1 : GATES;
constexpr int GATES_ROWS = TAPE ? TAPE_ROWS : GATES;

struct Fetched {
  Pair values[FETCHED];
  bool restarts;  // between this step and the one that follows it in the sweep
  Pair dropout;   // the factors on this step's output
};

// Fetches each turn's inputs AHEAD turns early. A thread reads only what it fetched itself, so nothing synchronises.
class Prefetcher {
 public:
  struct Ring {
    Stored<Real> values[AHEAD][FETCHED][CELL_THREADS];
    u32 bytes[AHEAD][at_least_one(RESETS + 2 * DROPOUT)][RESETS || DROPOUT ? CELL_THREADS : 1];
  };

  // A sweep that is `fed` gets its input gates, or its output's gradient, from its neighbour in a wavefront.
  INLINE Prefetcher(const Arguments& args, const Sweep& sweep, const Seat& seat, Ring& ring, bool fed)
      : args(args), sweep(sweep), seat(seat), ring(ring), fed(fed), coming{0, seat.team} {
#pragma unroll 1
    for (int i = 0; i < AHEAD; ++i) refill();
  }

  // What it gives for a strand that does not exist, or in place of a tensor that is not there, means nothing.
  INLINE Fetched take(const Strand& strand, int t, int length) const {
    wait_for_copies<AHEAD - 1>();
    Fetched fetched = {{}, false, both(1.0f)};
    UNROLLED(i, FETCHED) fetched.values[i] = widen<Real>(ring.values[slot][i][seat.thread]);
    if constexpr (RESETS) {
      const int border = strand.border_after(t);
      fetched.restarts = border > 0 && border < length && byte(0, args.reset + strand.row(border));
    }
    if (DROPOUT && sweep.keep) {
      const float scale = __uint_as_float(args.keep_scale);
      UNROLLED(i, 2) fetched.dropout[i] = byte(RESETS + i, keep(strand, t) + i) ? scale : 0.0f;
    }
    return fetched;
  }

  // Reuses the slot that `take` has just read.
  INLINE void refill() {
    const Strand strand(args, sweep, seat, coming.tile);
    if (strand.exists && coming.step < static_cast<int>(args.steps)) {
      const int t = strand.time(coming.step);
      const Real* gates = sweep.gates + strand.row(t) * (GATES_ROWS * PITCH);
      if (BACKWARD || !fed) UNROLLED(i, FETCHED - BACKWARD) fetch(i, gates + i * PITCH);
      if (BACKWARD && sweep.output) fetch(TAPE_ROWS, sweep.output + strand.row(t) * static_cast<u32>(args.output_stride));
      if (RESETS) fetch_byte(0, args.reset + strand.row(strand.border_after(t)));
      if (DROPOUT && sweep.keep) UNROLLED(i, 2) if (seat.has_unit(i)) fetch_byte(RESETS + i, keep(strand, t) + i);
    }
    commit_copies();
    coming = coming.next(seat.team, TEAMS, args.tiles);
    slot = (slot + 1) % AHEAD;
  }

 private:
  INLINE const u8* keep(const Strand& strand, int t) const { return sweep.keep + strand.row(t) * HIDDEN + seat.unit; }

  INLINE void fetch(int i, const Real* row) {
    copy_async(&ring.values[slot][i][seat.thread], reinterpret_cast<const Stored<Real>*>(row + seat.unit));
  }

  // The smallest copy is an aligned word. Cutting it off after the byte keeps it inside the tensor's storage.
  INLINE static int within_word(const u8* place) { return reinterpret_cast<u64>(place) % 4; }
  INLINE void fetch_byte(int i, const u8* place) {
    copy_async(&ring.bytes[slot][i][seat.thread], reinterpret_cast<const u32*>(place - within_word(place)), within_word(place) + 1);
  }
  INLINE bool byte(int i, const u8* place) const { return ring.bytes[slot][i][seat.thread] >> 8 * within_word(place); }

  const Arguments& args;
  const Sweep& sweep;
  const Seat& seat;
  Ring& ring;
  bool fed;
  Turn coming;
  u32 slot = 0;
};

struct TeamMemory {
  Carried carried;
  Prefetcher::Ring ring;
};

// One of the two units of each pair, as the cell's functions take them.
template <int N>
struct OneUnit {
  float values[N];
  INLINE OneUnit(const Pair* pairs, int i) { UNROLLED(n, N) values[n] = pairs[n][i]; }
  INLINE operator const float*() const { return values; }
};

struct Vectors {
  Pair values[at_least_one(VECTORS)] = {};
  INLINE Vectors(const Sweep& sweep, const Seat& seat) { UNROLLED(v, VECTORS) values[v] = seat.read(sweep.vectors[v]); }
  INLINE OneUnit<at_least_one(VECTORS)> of_unit(int i) const { return {values, i}; }
};
