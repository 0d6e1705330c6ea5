// The life of a thread that applies the cell. `link` joins it to the other blocks:
//
//   publish(turn, values)    sends what this turn's product multiplies
//   receive(turn, sums)      waits for that product
//   fed(), take_feed(...)    in a wavefront, the product with what the neighbouring layer passed on
//   feeds(), pass_on(...)    and the same from the other side
#pragma once
#include "cell.cuh"  // generated: the cell's equations
#include "strand.cuh"

template <class Link>
INLINE void run_cells(const Arguments& args, const Sweep& sweep, const Seat& seat, TeamMemory& memory, Link link) {
  const int steps = args.steps, tiles = args.tiles;
  Carried& carried = memory.carried;
  Prefetcher inputs(args, sweep, seat, memory.ring, link.fed());
  const Vectors vectors(sweep, seat);
  Pair bias[SLOTS] = {};
  if (sweep.bias_ih) UNROLLED(g, GATES) {
    bias[g] = seat.read(sweep.bias_ih + g * HIDDEN);
    bias[hidden_slot(g)] = bias[hidden_slot(g)] + seat.read(sweep.bias_hh + g * HIDDEN);
  }

  for (int tile = seat.team; tile < tiles; tile += TEAMS) {
    const Strand strand(args, sweep, seat, tile);
    const int length = carried.length[tile][seat.index] = strand.read_length();
    const Flags restarts = strand.units_if(strand.restarts_at_once(length));
    UNROLLED(k, STATES) {
      carried.state[tile][k][seat.index] = select(restarts, both(initial(k)), strand.read_first(k, initial(k)));
    }
    Pair h = carried.state[tile][0][seat.index];
    if constexpr (MASKED) h = h * (carried.mask[tile][seat.index] = strand.read_mask());
    link.publish({0, tile}, {h});
  }

  for (Turn turn = {0, seat.team}; turn.step < steps; turn = turn.next(seat.team, TEAMS, tiles)) {
    // All that does not need the product comes first, while it is under way.
    const Strand strand(args, sweep, seat, turn.tile);
    const int t = strand.time(turn.step), length = carried.length[turn.tile][seat.index];
    const Flags running = strand.units_if(t < length);
    Fetched input = inputs.take(strand, t, length);
    if (link.fed()) link.take_feed(turn, input.values);
    Pair slot[SLOTS], state[STATES], mask = both(1.0f);
    UNROLLED(j, SLOTS) slot[j] = j < GATES ? input.values[j] + bias[j] : bias[j];
    UNROLLED(k, STATES) state[k] = carried.state[turn.tile][k][seat.index];
    if constexpr (MASKED) mask = carried.mask[turn.tile][seat.index];

    Pair hidden[GATES], next[STATES];
    link.receive(turn, hidden);
    UNROLLED(g, GATES) slot[hidden_slot(g)] = slot[hidden_slot(g)] + hidden[g];
    UNROLLED(i, 2) {
      float result[STATES];
      cell_forward(OneUnit<SLOTS>(slot, i), OneUnit<STATES>(state, i), vectors.of_unit(i), result);
      UNROLLED(k, STATES) next[k][i] = result[k];
    }
    const Pair output = select(running, DROPOUT ? next[0] * input.dropout : next[0], {});
    UNROLLED(k, STATES) {
      next[k] = select(strand.units_if(input.restarts), both(initial(k)), select(running, next[k], state[k]));
    }
    if (turn.step + 1 < steps) link.publish({turn.step + 1, turn.tile}, {MASKED ? next[0] * mask : next[0]});
    if (link.feeds()) link.pass_on(turn, {output});

    UNROLLED(k, STATES) carried.state[turn.tile][k][seat.index] = next[k];
    if (strand.exists && (LAYERS == 1 || sweep.output)) {
      Real* row = sweep.output + strand.row(t) * static_cast<u32>(args.output_stride);
      if constexpr (HIDDEN % 2) seat.write(row, output);
      else if (seat.has_unit(0)) store_aligned(row + seat.unit, output);
    }
    if (TAPE && strand.exists) {
      Real* row = sweep.gates + strand.row(t) * (TAPE_ROWS * PITCH) + seat.unit;
      state[0] = select(running, state[0], {});  // a product reads it, even past the sequence's end
      UNROLLED(j, TAPE_ROWS) store_aligned(row + j * PITCH, j < SLOTS ? slot[j] : state[j - SLOTS]);
    }
    inputs.refill();
  }

  for (int tile = seat.team; tile < tiles; tile += TEAMS) {
    UNROLLED(k, STATES) Strand(args, sweep, seat, tile).write_last(k, carried.state[tile][k][seat.index]);
  }
}
