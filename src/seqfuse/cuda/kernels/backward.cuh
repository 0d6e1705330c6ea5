// The life of a thread that differentiates the cell: forward.cuh with the steps in the opposite order and the weights
// transposed. It carries the state's gradient, and publishes the gates'.
#pragma once
#include "cell.cuh"  // generated: the cell's equations
#include "strand.cuh"

template <class Link>
INLINE void run_cells(const Arguments& args, const Sweep& sweep, const Seat& seat, TeamMemory& memory, Link link) {
  const int steps = args.steps, tiles = args.tiles;
  Carried& carried = memory.carried;
  Prefetcher inputs(args, sweep, seat, memory.ring, link.fed());
  const Vectors vectors(sweep, seat);
  Pair totals[SLOTS + VECTORS] = {};

  for (int tile = seat.team; tile < tiles; tile += TEAMS) {
    const Strand strand(args, sweep, seat, tile);
    carried.length[tile][seat.index] = strand.read_length();
    if constexpr (MASKED) carried.mask[tile][seat.index] = strand.read_mask();
    UNROLLED(k, STATES) carried.state[tile][k][seat.index] = strand.read_first(k, 0.0f);
  }

  // The gradient of the state that enters a turn: what the thread carries, and what flows back through weight_hh.
  const auto incoming = [&](Turn turn, bool restarts, Pair (&grad)[STATES]) {
    UNROLLED(k, STATES) grad[k] = carried.state[turn.tile][k][seat.index];
    if (turn.step > 0) {
      Pair through[1], mask = both(1.0f);
      if constexpr (MASKED) mask = carried.mask[turn.tile][seat.index];
      link.receive({turn.step - 1, turn.tile}, through);
      grad[0] = grad[0] + (MASKED ? through[0] * mask : through[0]);
    }
    if (restarts) UNROLLED(k, STATES) grad[k] = {};
  };

  for (Turn turn = {0, seat.team}; turn.step < steps; turn = turn.next(seat.team, TEAMS, tiles)) {
    // The cell is run again from the tape while the product is under way.
    const Strand strand(args, sweep, seat, turn.tile);
    const int t = strand.time(turn.step), length = carried.length[turn.tile][seat.index];
    const Flags running = strand.units_if(t < length);
    const Fetched tape = inputs.take(strand, t, length);
    CellBackward cells[2];
    UNROLLED(i, 2) cells[i].recall(OneUnit<SLOTS>(tape.values, i), OneUnit<STATES>(tape.values + SLOTS, i), vectors.of_unit(i));
    Pair from_above[1] = {sweep.output ? tape.values[TAPE_ROWS] : Pair{}};
    if (link.fed()) link.take_feed(turn, from_above);

    Pair grad[STATES], result[SLOTS + VECTORS], earlier[STATES];
    incoming(turn, tape.restarts, grad);
    UNROLLED(i, 2) {
      OneUnit<STATES> whole(grad, i);
      whole.values[0] += DROPOUT ? from_above[0][i] * tape.dropout[i] : from_above[0][i];
      float of_inputs[SLOTS + VECTORS], of_state[STATES];
      cells[i].apply(whole, of_inputs, of_state, of_inputs + SLOTS);
      UNROLLED(j, SLOTS + VECTORS) result[j][i] = running[i] ? of_inputs[j] : 0.0f;
      UNROLLED(k, STATES) earlier[k][i] = running[i] ? of_state[k] : grad[k][i];
    }
    Pair of_wx[GATES], of_wh[GATES];
    UNROLLED(g, GATES) of_wx[g] = result[g], of_wh[g] = result[hidden_slot(g)];
    link.publish(turn, of_wh);
    if (link.feeds()) link.pass_on(turn, of_wx);

    UNROLLED(k, STATES) carried.state[turn.tile][k][seat.index] = earlier[k];
    UNROLLED(j, SLOTS + VECTORS) totals[j] = totals[j] + result[j];
    if (strand.exists) {
      Real* row = sweep.gate_gradients + strand.row(t) * (GRADIENT_ROWS * PITCH) + seat.unit;
      UNROLLED(j, GRADIENT_ROWS) store_aligned(row + j * PITCH, j < GATES ? of_wx[j] : of_wh[j - GATES]);
    }
    inputs.refill();
  }

  for (int tile = seat.team; tile < tiles; tile += TEAMS) {
    const Strand strand(args, sweep, seat, tile);
    Pair grad[STATES];
    incoming({steps, tile}, strand.restarts_at_once(carried.length[tile][seat.index]), grad);
    UNROLLED(k, STATES) strand.write_last(k, grad[k]);
  }
  if (sweep.totals && seat.column < args.width && seat.in_pitch()) {
    const i64 row = (blockIdx.y * min(TEAMS, tiles) + seat.team) * args.width + seat.column;
    UNROLLED(j, SLOTS + VECTORS) store_aligned(sweep.totals + (row * (SLOTS + VECTORS) + j) * PITCH + seat.unit, totals[j]);
  }
}
