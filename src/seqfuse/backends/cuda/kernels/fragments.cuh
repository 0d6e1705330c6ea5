// A warp's share of a weight matrix, and how it becomes the operands of mmas.
#pragma once
#include "packet.cuh"

// A block multiplies ROWS rows by one of SLICES slices of the packets. Forward, its rows are the gates of its units.
// Backward, they are the transposed matrix's, for the units of the SLICES blocks that share them.
constexpr int ROWS = RECEIVED * SLICES * UNITS;
constexpr int SLICE_PACKETS = PACKETS / SLICES;

// A warp takes STRIPS strips of 16 rows by CHUNKS chunks of four packets.
constexpr int STRIPS = ceil_div(ROWS, 16 * ROW_WARPS);
constexpr int CHUNKS = ceil_div(SLICE_PACKETS, 4 * DEPTH_WARPS);

// Each part of a chunk is a piece, and each strip and piece two fragments. HELD of them stay in registers, and the rest
// in shared memory.
constexpr int PIECES = CHUNKS * PARTS, FRAGMENTS = STRIPS * PIECES * 2;
INLINE int fragment_index(int piece, int half, int strip) { return (2 * piece + half) * STRIPS + strip; }

// The packets that a lane fetches of each tile.
constexpr int LOADS = STAGED ? ceil_div(CHUNKS, 8) : PIECES;

// A block's weights as pack_weights.cu leaves them. Those of a float32 layer are scaled, by one power of two for each
// warp.
struct Fragments {
  Words words[FRAGMENTS][PRODUCT_THREADS];
  float scales[PRODUCT_THREADS];
};

// A team's thread takes its sums in parcels, which hold two gates if their number is even. So rows are ordered by
// parcel, by pair of units, by gate within the parcel, and by unit.
constexpr int PARCEL_PAIRS = even_split(RECEIVED), PARCELS = RECEIVED / PARCEL_PAIRS;
using Parcel = Vector<Pair, PARCEL_PAIRS>;

// An mma leaves the order of rows and of the inner axis to us. We give a lane eight neighbouring columns, and rows such
// that it gets the sums of neighbours: two of a strip, or four of two strips if they pair up.
constexpr int TWINS = even_split(STRIPS);

// Where a thread sits among those that multiply.
struct Lane {
  u32 thread = threadIdx.x;
  u32 column = thread % 32 / 4;  // the sequence whose packets it brings
  u32 q = thread % 4;            // which packet of a chunk
  u32 depth_warp = thread / 32 / ROW_WARPS;

  // It holds the weights of two rows of each strip.
  INLINE u32 row(int strip, int i) const {
    const u32 first = thread / 32 % ROW_WARPS * STRIPS * 16;
    if constexpr (TILES_PER_MMA == 2) return first + strip * 16 + i * 8 + column;
    return first + column * 2 * TWINS + strip / TWINS * 16 * TWINS + strip % TWINS * 2 + i;
  }

  INLINE u32 in_slice(int chunk) const { return (depth_warp * CHUNKS + chunk) * 4 + q; }
  INLINE bool has_packet(int chunk) const { return EVEN || in_slice(chunk) < SLICE_PACKETS; }

  // A lane that has no packet or no sequence reads another's, which costs less than a branch. In the first case its
  // weights are zeros, and in the second nobody wants the sums.
  INLINE u32 packet(int chunk) const {
    return blockIdx.x % SLICES * SLICE_PACKETS + (has_packet(chunk) ? in_slice(chunk) : 0);
  }
  INLINE u32 place(int load, u32 width) const {
    if constexpr (STAGED) {
      const u32 own = 32 * load + thread % 32;
      return packet_place(own < PACKETS ? own : 0, min(thread / 32, width - 1));
    }
    const u32 own = min(column, width - 1);
    return EVEN ? packet_place(packet(0), own) + load * 32
                : packet_place(packet(load / PARTS), own) + load % PARTS * 32;
  }

  static constexpr bool EVEN = (STAGED ? 32 * LOADS : DEPTH_WARPS * CHUNKS * 4) == SLICE_PACKETS;
};

using Eight = Vector<Stored<Real>, 4>;
using Patch = Vector<Eight, 2>;  // a lane's two rows of one strip, by its packet of one chunk

INLINE Pair joined(float first, float second) { return {first, second}; }

template <class Narrow>
INLINE u32 joined(Narrow first, Narrow second) {
  return first.bits | u32{second.bits} << 16;
}

// The weights that join one row of the block to one packet; zeros outside the matrix. There is no branch here, so that
// many loads are under way at once.
INLINE Eight read(const Real* matrix, bool wanted, u32 row, u32 packet) {
  const u32 parcel = row / 2 / PARCEL_PAIRS;
  const u32 gate = BACKWARD ? packet % GATES : parcel / (UNITS / 2) * PARCEL_PAIRS + row / 2 % PARCEL_PAIRS;
  const u32 unit = BACKWARD ? packet / GATES * 8 : blockIdx.x * UNITS + parcel % (UNITS / 2) * 2 + row % 2;
  const u32 column = BACKWARD ? blockIdx.x / SLICES * ROWS + row : packet * 8;
  const auto from = [&](u32 k, auto zeros) {
    const u32 down = unit + BACKWARD * k, along = column + !BACKWARD * k;
    const bool inside = wanted && (BLOCKS * UNITS == HIDDEN || down < HIDDEN) && along < HIDDEN;
    const Real* place = matrix + (inside ? (gate * HIDDEN + down) * HIDDEN + along : 0);
    const auto found = *reinterpret_cast<const decltype(zeros)*>(place);
    return inside ? found : zeros;
  };
  if constexpr (!BACKWARD && HIDDEN % 8 == 0) return from(0, Eight{});
  Eight numbers;
  UNROLLED(w, 4) {
    if constexpr (!BACKWARD && HIDDEN % 2 == 0) numbers[w] = from(2 * w, Stored<Real>{});
    else numbers[w] = joined(from(2 * w, Real{}), from(2 * w + 1, Real{}));
  }
  return numbers;
}

INLINE Patch read_patch(const Real* matrix, const Lane& lane, int strip, int chunk) {
  Patch patch;
  UNROLLED(r, 2) {
    const u32 row = lane.row(strip, r);
    patch[r] = read(matrix, row < ROWS && chunk < CHUNKS && lane.has_packet(chunk), row, lane.packet(chunk));
  }
  return patch;
}

// Among four neighbouring lanes, word w of lane q becomes word q of lane w.
INLINE void transpose_in_quad(Words& x) {
  UNROLLED(round, 2)
    UNROLLED(w, 4) {
      const int bit = 1 << round;
      if (w & bit) continue;
      const bool upper = threadIdx.x & bit;
      const u32 received = __shfl_xor_sync(ALL_LANES, upper ? x[w] : x[w + bit], bit);
      x[w] = upper ? received : x[w], x[w + bit] = upper ? x[w + bit] : received;
    }
}

// Only the weights of a float32 layer have a `factor` and a second part.
INLINE u32 operand_of(Pair two, float factor, int part) { return pack_part(two * both(factor), part); }
INLINE u32 operand_of(u32 two, float, int) { return two; }

// The two halves of a piece.
INLINE Vector<Words, 2> fragments_of(const Patch& patch, float factor = 1.0f, int part = 0) {
  Vector<Words, 2> rows, halves;
  UNROLLED(r, 2) {
    UNROLLED(w, 4) rows[r][w] = operand_of(patch[r][w], factor, part);
    if constexpr (STAGED) transpose_in_quad(rows[r]);  // a warpgroup takes the inner axis in its own order
  }
  UNROLLED(half, 2)
    UNROLLED(w, 4) {  // as an mma wants its operand
      const int row = TILES_PER_MMA == 1 ? w % 2 : w / 2, pair = TILES_PER_MMA == 1 ? w / 2 : w % 2;
      halves[half][w] = rows[row][2 * half + pair];
    }
  return halves;
}
