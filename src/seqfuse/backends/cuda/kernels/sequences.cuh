// What the forward and the backward pass have in common: a thread's sequences, and its reads from global memory.
#pragma once
#include "arguments.cuh"

using Flags = Vector<bool, 2>;

// A thread's two units, in one sequence of each of its tiles.
struct SequenceView {
  const Arguments& args;
  const Sweep& sweep;
  const ThreadCoord& coord;
  const u32 steps;
  u32 first_sequence;
  u32 live_tiles;  // a bit for each: tiles may be narrower than a team, and the last may hang over the batch
  u32 first_time, time_stride;

  INLINE SequenceView(const Arguments& args, const Sweep& sweep, const ThreadCoord& coord)
      : args(args), sweep(sweep), coord(coord), steps(args.steps()) {
    first_sequence = blockIdx.y * args.tiles * args.width + coord.column;
    live_tiles = 0;
    if (coord.column < args.width && coord.in_pitch())
      for (u32 tile = 0; tile < args.tiles && sequence(tile) < args.sequences.batch; ++tile)
        live_tiles |= args.serves(sequence(tile)) << tile;
    first_time = sweep.reverse != BACKWARD ? steps - 1 : 0;
    time_stride = sweep.reverse != BACKWARD ? -1 : 1;
    settle(first_sequence), settle(live_tiles), settle(first_time), settle(time_stride);
  }

  INLINE bool exists(u32 tile) const { return live_tiles >> tile & 1; }
  INLINE u32 sequence(u32 tile) const { return first_sequence + tile * args.width; }
  INLINE u32 time(Turn turn) const { return first_time + turn.step * time_stride; }
  INLINE u32 row(Turn turn) const { return args.sequences.row(time(turn), sequence(turn.tile)); }
  INLINE bool has_row(Turn turn) const {
    return exists(turn.tile) && args.sequences.has_row(time(turn), sequence(turn.tile));
  }
  INLINE Turn after(Turn turn) const { return turn.next(coord.team, TEAMS, args.tiles); }
  INLINE Flags units_if(bool condition) const {
    return {condition && coord.has_unit(0), condition && coord.has_unit(1)};
  }

  // Whose `reset` stands between this step and the one that follows it in the sweep; 0 if none follows.
  INLINE u32 border_after(Turn turn) const {
    const u32 border = time(turn) + !sweep.reverse;
    return border < steps ? border : 0;
  }

  INLINE bool restarts_at_once(u32 tile, u32 length) const {
    return RESETS && !sweep.reverse && length && args.sequences.reset[sequence(tile)];
  }

  INLINE u32 read_length(u32 tile) const { return !exists(tile) ? 0 : args.sequences.length(sequence(tile)); }
  INLINE Pair read_mask(u32 tile) const { return exists(tile) ? coord.read(sweep.mask + state_row(tile)) : Pair{}; }

  INLINE Pair read_first(u32 tile, int k, float otherwise) const {
    if (!exists(tile) || !sweep.first[k]) return select(units_if(exists(tile)), both(otherwise), {});
    if (args.float_states) return coord.read(static_cast<const float*>(sweep.first[k]) + state_row(tile));
    return coord.read(static_cast<const Real*>(sweep.first[k]) + state_row(tile));
  }

  INLINE void write_last(u32 tile, int k, Pair x) const {
    if (!exists(tile) || !sweep.last[k]) return;
    if (args.float_states) coord.write(static_cast<float*>(sweep.last[k]) + state_row(tile), x);
    else coord.write(static_cast<Real*>(sweep.last[k]) + state_row(tile), x);
  }

 private:
  INLINE u64 state_row(u32 tile) const { return static_cast<u64>(sequence(tile)) * HIDDEN; }
};

// What a thread keeps of each of its tiles between turns: in registers if it has only one.
struct Carried {
  Vector<Pair, STATES + MASKED> values;  // the state, or its gradient; then the mask
  u32 length;

  INLINE Pair& state(int k) { return values[k]; }
  INLINE Pair masked(Pair x) const { return MASKED ? x * values[STATES + MASKED - 1] : x; }
};

class StateStash {
 public:
  static constexpr bool NEEDED = TILES > TEAMS;
  struct Memory {
    Pair values[NEEDED ? TILES : 1][STATES + MASKED][TEAM_THREADS];
    u32 lengths[NEEDED ? TILES : 1][TEAM_THREADS];
  };

  INLINE StateStash(Memory& memory, const ThreadCoord& coord) : memory(memory), index(coord.index) {}

  INLINE Carried get(u32 tile) const {
    if constexpr (!NEEDED) return only;
    Carried carried;
    UNROLLED(k, STATES + MASKED) carried.values[k] = memory.values[tile][k][index];
    carried.length = memory.lengths[tile][index];
    return carried;
  }

  INLINE void start(const SequenceView& view, u32 tile, Carried& carried) {
    if constexpr (MASKED) carried.values[STATES] = view.read_mask(tile);
    if constexpr (MASKED && NEEDED) memory.values[tile][STATES][index] = carried.values[STATES];
    if constexpr (NEEDED) memory.lengths[tile][index] = carried.length;
    update(tile, carried);
  }

  INLINE void update(u32 tile, const Carried& carried) {
    if constexpr (NEEDED)
      UNROLLED(k, STATES) memory.values[tile][k][index] = carried.values[k];
    else only = carried;
  }

 private:
  Memory& memory;
  u32 index;
  Carried only;
};

// Forward, a turn reads its input gates. Backward, it reads its row of the tape and then the output's gradient.
constexpr int FETCHED = BACKWARD ? TAPE_ROWS + 1 : GATES;

struct Fetched {
  Pair values[FETCHED];
  bool restarts;  // between this step and the one that follows it in the sweep
  Pair dropout;   // the factors on this step's output
};

// Fetches each turn's inputs AHEAD turns early. A thread reads only what it fetched itself, so nothing synchronises.
class Prefetcher {
 public:
  // Worked out with the fetch, since the assembler would move that work between a turn's product and its packets.
  struct alignas(8) Border {
    u32 time;  // past every length if no step follows
    u32 bits;  // those of its `reset` in the word that was fetched
  };

  struct Slot {
    Stored<Real> values[FETCHED][CELL_THREADS];
    u32 bytes[at_least_one(RESETS + 2 * DROPOUT)][RESETS || DROPOUT ? CELL_THREADS : 2];
    Border borders[RESETS ? CELL_THREADS : 1];
  };

  const Rows<Real> gates, output;

  // A sweep that is `fed` gets its input gates, or its output's gradient, from its neighbour in a wavefront.
  INLINE Prefetcher(const SequenceView& view, Slot (&ring)[AHEAD], bool fed)
      : gates(view.sweep.gates + view.coord.unit, (TAPE ? TAPE_ROWS : GATES) * PITCH * sizeof(Real)),
        output(view.sweep.output + view.coord.unit, view.args.output_stride * sizeof(Real)),
        view(view),
        ring(ring),
        fed(fed),
        coming{0, view.coord.team} {
    // Where the output has no gradient, nothing is ever fetched over these zeros.
    if constexpr (BACKWARD)
      UNROLLED(i, AHEAD) ring[i].values[TAPE_ROWS][view.coord.thread] = {};
#pragma unroll 1
    for (int i = 0; i < AHEAD; ++i) refill();
  }

  // What it gives for a row that does not exist means nothing.
  INLINE Fetched take(Turn turn, u32 length) const {
    Fetched fetched = {{}, false, both(1.0f)};
    if (idle()) return fetched;
    wait_for_copies<AHEAD - 1>();
    UNROLLED(i, FETCHED) fetched.values[i] = widen<Real>(ring[slot].values[i][view.coord.thread]);
    if constexpr (RESETS) {
      const Border border = ring[slot].borders[view.coord.thread];
      fetched.restarts = (border.time < length) & ((ring[slot].bytes[0][view.coord.thread] & border.bits) != 0);
    }
    if (DROPOUT && view.sweep.keep) {
      UNROLLED(i, 2) fetched.dropout[i] = byte(RESETS + i, keep(turn) + i) ? view.args.keep_scale : 0.0f;
    }
    return fetched;
  }

  // Reuses the slot that `take` has just read.
  INLINE void refill() {
    if (idle()) return;
    if (coming.step < view.steps && view.has_row(coming)) {
      const u32 row = view.row(coming);
      each_input(row, [&](int i, const Real* place) { fetch(i, place); });
      // In a packed batch that is some other thread's row, which does as well.
      const u32 later = row + PREFETCHED_STEPS * view.time_stride * view.args.sequences.batch;
      if (PREFETCHED_STEPS && later < all_rows())
        each_input(later, [](int, const Real* place) { prefetch_to_l2(place); });
      if constexpr (RESETS) fetch_reset();
      if (DROPOUT && view.sweep.keep)
        UNROLLED(i, 2)
          if (view.coord.has_unit(i)) fetch_byte(RESETS + i, keep(coming) + i, view.sweep.keep + all_rows() * HIDDEN);
    }
    commit_copies();
    coming = view.after(coming);
    slot = (slot + 1) % AHEAD;
  }

 private:
  INLINE bool idle() const { return fed && !BACKWARD && !RESETS && !DROPOUT; }

  INLINE u64 all_rows() const { return view.args.sequences.rows; }
  INLINE const u8* keep(Turn turn) const {
    return view.sweep.keep + static_cast<u64>(view.row(turn)) * HIDDEN + view.coord.unit;
  }

  template <class Use>
  INLINE void each_input(u32 row, Use use) const {
    if (BACKWARD || !fed)
      UNROLLED(i, FETCHED - BACKWARD) use(i, gates[row] + i * PITCH);
    if (BACKWARD && view.sweep.output) use(TAPE_ROWS, output[row]);
  }

  INLINE void fetch(int i, const Real* place) {
    copy_async(&ring[slot].values[i][view.coord.thread], reinterpret_cast<const Stored<Real>*>(place));
  }

  // The smallest copy is an aligned word. The tensor's last may reach past its `end`, and then the byte is loaded.
  INLINE static u32 within_word(const u8* place) { return reinterpret_cast<u64>(place) % 4; }
  INLINE void fetch_byte(int i, const u8* place, const u8* end) {
    const u8* word = place - within_word(place);
    u32& to = ring[slot].bytes[i][view.coord.thread];
    if (word + 4 <= end) copy_async(&to, reinterpret_cast<const u32*>(word));
    else to = *place << 8 * within_word(place);
  }

  INLINE void fetch_reset() {
    const u32 time = view.border_after(coming);
    const u8* place = view.args.sequences.reset + (time * view.args.sequences.batch + view.sequence(coming.tile));
    fetch_byte(0, place, view.args.sequences.reset + all_rows());
    ring[slot].borders[view.coord.thread] = {time ? time : ~0u, 0xffu << 8 * within_word(place)};
  }

  INLINE bool byte(int i, const u8* place) const {
    return ring[slot].bytes[i][view.coord.thread] >> 8 * within_word(place) & 0xff;
  }

  const SequenceView& view;
  Slot (&ring)[AHEAD];
  bool fed;
  Turn coming;
  u32 slot = 0;
};

struct TeamMemory {
  StateStash::Memory stash;
  Prefetcher::Slot ring[AHEAD];
};

// One of the two units of each pair, as the cell's functions take them.
template <int N>
struct OneUnit {
  float values[N];
  INLINE OneUnit(const Pair* pairs, int i) {
    UNROLLED(n, N) values[n] = pairs[n][i];
  }
  INLINE operator const float*() const { return values; }
};

struct Vectors {
  Pair values[at_least_one(VECTORS)] = {};
  INLINE Vectors(const Sweep& sweep, const ThreadCoord& coord) {
    UNROLLED(v, VECTORS) values[v] = coord.read(sweep.vectors[v]);
  }
  INLINE OneUnit<at_least_one(VECTORS)> of_unit(int i) const { return {values, i}; }
};
