// What a cell gave at every step, computed again from the tape, and after those rows what it gave last.
//
// Grid: (any, directions).
#include "rows.cuh"
#include "cell.cuh"  // generated: the cell's equations

constexpr int TAPE_ROWS = SLOTS + STATES;

struct Arguments {
  Sequences sequences;
  const Real* tape;  // [D, R, TAPE_ROWS, HIDDEN]
  Real* outputs;     // [R + B, D, HIDDEN]
  u64 reverse[2];
};

KERNEL(THREADS) recall(const __grid_constant__ Arguments args) {
  const Sequences& sequences = args.sequences;
  const u64 direction = blockIdx.y, rows = sequences.rows;
  for (u64 i = blockIdx.x; i < u64{sequences.steps} * sequences.batch; i += gridDim.x) {
    const u32 time = i / sequences.batch, sequence = i % sequences.batch;
    if (!sequences.has_row(time, sequence)) continue;
    const u64 row = sequences.row(time, sequence);
    const u32 length = sequences.length(sequence), last = args.reverse[direction] || !length ? 0 : length - 1;
    const Real* taped = args.tape + (direction * rows + row) * TAPE_ROWS * HIDDEN;
    const auto output_row = [&](u64 index) { return args.outputs + (index * gridDim.y + direction) * HIDDEN; };
    for (u32 unit = 2 * threadIdx.x; unit < HIDDEN; unit += 2 * THREADS) {
      Pair output;
      UNROLLED(n, 2) {
        float own[TAPE_ROWS], next[STATES] = {};
        UNROLLED(j, TAPE_ROWS)
          own[j] = widen<Real>(*reinterpret_cast<const Stored<Real>*>(taped + j * HIDDEN + unit))[n];
        if (time < length) cell_forward(own, own + SLOTS, nullptr, next);
        output[n] = next[0];
      }
      store_aligned(output_row(row) + unit, output);
      if (time == last) store_aligned(output_row(rows + sequence) + unit, output);
    }
  }
}
