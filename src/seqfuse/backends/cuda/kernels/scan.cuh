// The life of a thread that runs two lanes of a scan for each of its tiles. forward.cuh describes `link`.
//
// The product cuts a step into three functions:
//
//   recall   what follows from the step's inputs alone
//   begin    what also needs the state, up to the product's operand
//   end      what needs the product, up to the next state
//
// A turn ends one step and begins the next, so that only the work that depends on a product stands between it and
// the next one.
#pragma once
#include "arguments.cuh"
#include "step.cuh"  // generated: the records and those functions

// A thread without a sequence or a unit repeats the work of one that has, and writes nothing.
struct LanePair {
  Coordinates lanes[2];
  Vector<bool, 2> exists;

  INLINE LanePair(u32 sequence, u32 unit, bool wanted)
      : lanes{{blockIdx.z, min(sequence, u32{BATCH - 1}), min(unit, u32{(HIDDEN - 1) / 2 * 2})},
              {blockIdx.z, min(sequence, u32{BATCH - 1}), min(unit + 1, u32{HIDDEN - 1})}},
        exists{wanted && sequence < BATCH && unit < HIDDEN, wanted && sequence < BATCH && unit + 1 < HIDDEN} {}

  template <class Record>
  INLINE void write(const Record (&records)[2], const Tensors& tensors, i64 time = 0) const {
    if (!exists[0]) return;
    Record::each([&](auto element, auto member) {
      using Both = Vector<typename decltype(element)::Type, 2>;
      if constexpr (decltype(element)::IS_PAIRED) {
        if (element.belongs_to(lanes[0]))
          *reinterpret_cast<Both*>(element.at(tensors, lanes[0], time)) = {records[0].*member, records[1].*member};
      } else {
        UNROLLED(i, 2)
          if (exists[i] && element.belongs_to(lanes[i])) *element.at(tensors, lanes[i], time) = records[i].*member;
      }
    });
  }
};

struct TurnView {
  const Arguments& args;
  const ThreadCoord& coord;

  INLINE LanePair pair(u32 tile) const {
    return {(blockIdx.y * args.tiles + tile) * args.width + coord.column, coord.unit, coord.column < args.width};
  }
  INLINE u32 time(u32 step) const { return REVERSE ? args.steps() - 1 - step : step; }
  INLINE Turn after(Turn turn) const { return turn.next(coord.team, TEAMS, args.tiles); }
};

// Fetches the inputs of the step that a turn begins, AHEAD turns early. A thread reads only what it fetched itself.
class InputRing {
 public:
  using Slot = Vector<u32, 2>[at_least_one(FETCHED_PAIRS)][CELL_THREADS];

  INLINE InputRing(const TurnView& view, Slot (&ring)[AHEAD])
      : view(view), tensors(view.args.sweeps), ring(ring), coming{1, view.coord.team} {
#pragma unroll 1
    for (int i = 0; i < AHEAD; ++i) refill();
  }

  // Past the last step, what it gives means nothing.
  INLINE void take(const LanePair& pair, u32 time, Inputs (&inputs)[2]) const {
    wait_for_copies<AHEAD - 1>();
    int row = 0;
    Inputs::each([&](auto element, auto member) {
      using T = typename decltype(element)::Type;
      UNROLLED(i, 2) {
        const T* first = reinterpret_cast<const T*>(word(element, row, i));
        if constexpr (as_one(decltype(element)())) inputs[i].*member = first[i];
        else inputs[i].*member = first[sizeof(T) < 4 ? within_word(element.at(tensors, pair.lanes[i], time)) : 0];
      }
      row += ceil_div(sizeof(T), 4);
    });
  }

  // Reuses the slot that `take` has just read.
  INLINE void refill() {
    if (coming.step < view.args.steps()) {
      const LanePair pair = view.pair(coming.tile);
      int row = 0;
      Inputs::each([&](auto element, auto) {
        using T = typename decltype(element)::Type;
        UNROLLED(i, as_one(element) ? 1 : 2)
          fetch(element, word(element, row, i), element.at(tensors, pair.lanes[i], view.time(coming.step)));
        row += ceil_div(sizeof(T), 4);
      });
      if (const u32 later = coming.step + PREFETCHED_STEPS; PREFETCHED_STEPS && later < view.args.steps())
        prefetch_record<Inputs>(tensors, pair.lanes[0], view.time(later));
    }
    commit_copies();
    coming = view.after(coming);
    slot = (slot + 1) % AHEAD;
  }

 private:
  template <class E>
  static constexpr bool as_one(E) {
    return E::IS_PAIRED && (sizeof(typename E::Type) == 2 || sizeof(typename E::Type) == 4);
  }

  template <class T>
  INLINE static u32 within_word(const T* place) {
    return reinterpret_cast<u64>(place) % 4 / sizeof(T);
  }

  template <class E>
  INLINE u32* word(E element, int row, int i) const {
    if (sizeof(typename E::Type) == 8) return ring[slot][row + i][view.coord.thread].values;
    return ring[slot][row][view.coord.thread].values + (as_one(element) ? 0 : i);
  }

  template <class E, class T>
  INLINE void fetch(E element, u32* to, const T* place) const {
    if constexpr (as_one(E()) || sizeof(T) >= 4) {
      using Moved = Vector<T, as_one(E()) ? 2 : 1>;
      copy_async(reinterpret_cast<Moved*>(to), reinterpret_cast<const Moved*>(place));
    } else {  // the smallest copy is an aligned word, which at the tensor's ends may reach out of it
      const T* first = place - within_word(place);
      if (first >= element.start(tensors, 0) && first + 4 / sizeof(T) <= element.start(tensors, view.args.steps()))
        copy_async(to, reinterpret_cast<const u32*>(first));
      else reinterpret_cast<T*>(to)[within_word(place)] = *place;
    }
  }

  const TurnView& view;
  const Tensors& tensors;
  Slot (&ring)[AHEAD];
  Turn coming;
  u32 slot = 0;
};

// What a thread keeps of each of its tiles between turns: in registers if it has only one.
struct Carried {
  Constants constants[2];
  Midway steps[2];
};

constexpr bool STASHED = TILES > TEAMS;

struct TeamMemory {
  struct Stashed {
    Carried carried;
    u32 skew[sizeof(Carried) % 8 ? 2 : 1];  // an odd number of words keeps a warp's threads in different banks
  };

  Stashed stash[STASHED ? TILES : 1][STASHED ? TEAM_THREADS : 1];
  InputRing::Slot ring[AHEAD];
};

template <class Link>
INLINE void run_cells(const Arguments& args, const Tensors& tensors, const ThreadCoord& coord, TeamMemory& memory,
                      Link link) {
  const TurnView view = {args, coord};
  InputRing ring(view, memory.ring);
  Carried own;

  const auto begin_step = [&](Turn turn, const LanePair& pair, const Recalled(&recalled)[2], const State(&states)[2]) {
    Pair operand[SENT];
    EarlyOutputs outputs[2];
    UNROLLED(i, 2) {
      float numbers[SENT];
      own.steps[i] = begin(own.constants[i], recalled[i], states[i], numbers, outputs[i]);
      UNROLLED(n, SENT) operand[n][i] = coord.has_unit(i) ? numbers[n] : 0.0f;
    }
    link.publish(turn, operand);
    if constexpr (STASHED) memory.stash[turn.tile][coord.index].carried = own;
    pair.write(outputs, tensors, view.time(turn.step));
  };

  for (u32 tile = coord.team; tile < args.tiles; tile += TEAMS) {
    const LanePair pair = view.pair(tile);
    Recalled recalled[2];
    State states[2];
    UNROLLED(i, 2) {
      own.constants[i] = read_record<Constants>(tensors, pair.lanes[i]);
      recalled[i] = recall(own.constants[i], read_record<Inputs>(tensors, pair.lanes[i], view.time(0)));
      states[i] = start(read_record<Initial>(tensors, pair.lanes[i]));
    }
    begin_step({0, tile}, pair, recalled, states);
  }

  for (Turn turn = {0, coord.team}; turn.step < args.steps(); turn = view.after(turn)) {
    const LanePair pair = view.pair(STASHED ? turn.tile : coord.team);
    if constexpr (STASHED) own = memory.stash[turn.tile][coord.index].carried;
    Inputs inputs[2];
    Recalled recalled[2];
    ring.take(pair, view.time(turn.step + 1), inputs);
    UNROLLED(i, 2) recalled[i] = recall(own.constants[i], inputs[i]);

    Pair received[RECEIVED];
    State states[2];
    LateOutputs outputs[2];
    link.receive(turn, received);
    UNROLLED(i, 2) {
      float sums[RECEIVED];
      UNROLLED(n, RECEIVED) sums[n] = received[n][i];
      states[i] = end(own.constants[i], own.steps[i], sums, outputs[i]);
    }
    if (turn.step + 1 < args.steps()) {
      begin_step({turn.step + 1, turn.tile}, pair, recalled, states);
    } else {
      const Final finals[] = {finish(states[0]), finish(states[1])};
      pair.write(finals, tensors);
    }
    pair.write(outputs, tensors, view.time(turn.step));
    ring.refill();
  }
}
