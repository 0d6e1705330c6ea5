// A warp's share of a weight matrix, read once from torch's layout and kept as mma operands for the whole sequence.
#pragma once
#include "packet.cuh"

// A block multiplies ROWS rows by one of SLICES slices of the packets. Forward, its rows are the gates of its units.
// Backward, they are the transposed matrix's, for the units of the SLICES blocks that share them.
constexpr int ROWS = RECEIVED * SLICES * UNITS;
constexpr int SLICE_PACKETS = PACKETS / SLICES;

// A warp takes STRIPS strips of 16 rows by CHUNKS chunks of four packets.
constexpr int STRIPS = ceil_div(ROWS, 16 * ROW_WARPS);
constexpr int CHUNKS = ceil_div(SLICE_PACKETS, 4 * DEPTH_WARPS);

// Each strip and chunk is two fragments. HELD of them stay in registers, and the rest in shared memory.
constexpr int FRAGMENTS = STRIPS * CHUNKS * 2;
struct Overflow {
  Words fragments[at_least_one((FRAGMENTS - HELD) * PRODUCT_THREADS)];
};

// A team's thread takes its sums in parcels, which hold two gates if their number is even. So rows are ordered by
// parcel, by pair of units, by gate within the parcel, and by unit.
constexpr int PARCEL_PAIRS = even_split(RECEIVED), PARCELS = RECEIVED / PARCEL_PAIRS;
using Parcel = Vector<Pair, PARCEL_PAIRS>;

// An mma leaves the order of rows and of the inner axis to us. We give a lane eight neighbouring columns, and
// neighbouring rows: two of a strip, or four of two strips if they pair up.
constexpr int TWINS = even_split(STRIPS);

// Where a thread sits among those that multiply.
struct Lane {
  u32 column = threadIdx.x % 32 / 4;  // the sequence whose packets it brings
  u32 q = threadIdx.x % 4;            // which packet of a chunk; it gets the sums of sequences 2 q and 2 q + 1
  u32 depth_warp = threadIdx.x / 32 / ROW_WARPS;

  INLINE u32 row(int strip) const {
    return threadIdx.x / 32 % ROW_WARPS * STRIPS * 16 + column * 2 * TWINS + strip / TWINS * 16 * TWINS + strip % TWINS * 2;
  }

  INLINE u32 in_slice(int chunk) const { return (depth_warp * CHUNKS + chunk) * 4 + q; }
  INLINE bool has_packet(int chunk) const { return EVEN || in_slice(chunk) < SLICE_PACKETS; }

  // A lane that has no packet or no sequence reads another's, which costs less than a branch. In the first case its
  // weights are zeros, and in the second nobody wants the sums.
  INLINE u32 packet(int chunk) const { return blockIdx.x % SLICES * SLICE_PACKETS + (has_packet(chunk) ? in_slice(chunk) : 0); }
  INLINE u32 place(int chunk, u32 width) const {
    const u32 own = min(column, width - 1);
    return EVEN ? packet_place(packet(0), own) + chunk * 32 : packet_place(packet(chunk), own);
  }

  static constexpr bool EVEN = DEPTH_WARPS * CHUNKS * 4 == SLICE_PACKETS;
};

// N numbers of the row of one gate and unit, from `column` on; zeros outside the matrix. There is no branch here, so
// that many loads are under way at once.
template <int N>
INLINE Vector<float, N> read_weights(const Real* matrix, bool wanted, u32 gate, u32 unit, u32 column) {
  constexpr int RUN = HIDDEN % N == 0 ? N : HIDDEN % 2 == 0 ? 2 : 1;
  Vector<float, N> numbers;
  UNROLLED(run, N / RUN) {
    const bool inside = wanted && unit < HIDDEN && column + run * RUN < HIDDEN;
    const Real* place = matrix + (inside ? (gate * HIDDEN + unit) * HIDDEN + column + run * RUN : 0);
    if constexpr (RUN == 1) {
      const float x = load(place);
      numbers[run] = inside ? x : 0.0f;
    } else {
      const auto stored = *reinterpret_cast<const Vector<Stored<Real>, RUN / 2>*>(place);
      UNROLLED(i, RUN) numbers[run * RUN + i] = inside ? widen<Real>(stored[i / 2])[i % 2] : 0.0f;
    }
  }
  return numbers;
}

class Weights {
 public:
  INLINE Weights(const Real* matrix, const Lane& lane, Overflow& overflow) : overflow(overflow.fragments + threadIdx.x) {
    const int exponent = SCALED ? scale_exponent(matrix, lane) : 0;
    const Pair shrink = both(power_of_two(-exponent));
    scale = power_of_two(exponent);
    UNROLLED(chunk, CHUNKS) UNROLLED(strip, STRIPS) {
      const Patch patch = read(matrix, lane, strip, chunk);
      UNROLLED(half, 2) {
        Words fragment;
        UNROLLED(w, 4) {
          const Pair x = {patch[w % 2][half * 4 + w / 2 * 2], patch[w % 2][half * 4 + w / 2 * 2 + 1]};
          fragment[w] = narrow<Operand>(SCALED ? x * shrink : x);
        }
        const int i = index(chunk, half, strip);
        if (i < HELD) held[i] = fragment;
        else this->overflow[(i - HELD) * PRODUCT_THREADS] = fragment;
      }
    }
  }

  // Calls put(strip, s, sums) with this lane's rows of TWINS strips, for its sequence s.
  template <class Put>
  INLINE void times(Packet (&packets)[CHUNKS], Put put) const {
    // Four mmas that do not depend on each other hide their latency. More would only take registers.
    constexpr int BATCH = STRIPS % 4 == 0 ? 4 : STRIPS;
    constexpr int CHAINS = BATCH >= 3 ? 1 : BATCH == 2 || CHUNKS == 1 ? 2 : 4;
    Pair scales = both(scale);
    if constexpr (SCALED) scales = scales * align_scales(packets);
    UNROLLED(batch, STRIPS / BATCH) {
      float chains[BATCH][CHAINS][4] = {};
      UNROLLED(chunk, CHUNKS) UNROLLED(half, 2) UNROLLED(strip, BATCH) {
        const int i = index(chunk, half, batch * BATCH + strip);
        const Words fragment = i < HELD ? held[i] : overflow[(i - HELD) * PRODUCT_THREADS];
        const Packet& packet = packets[chunk];
        mma<SAME<Operand, BFloat>>(chains[strip][(2 * chunk + half) % CHAINS], fragment, packet[2 * half], packet[2 * half + 1]);
      }
      UNROLLED(twins, BATCH / TWINS) UNROLLED(s, 2) {
        Vector<Pair, TWINS> sums;
        UNROLLED(twin, TWINS) UNROLLED(row, 2) {
          const auto& own = chains[twins * TWINS + twin];
          float sum = own[0][2 * row + s];
          UNROLLED(chain, CHAINS - 1) sum += own[chain + 1][2 * row + s];
          sums[twin][row] = SCALED ? sum * scales[s] : sum;
        }
        put(batch * BATCH + twins * TWINS, s, sums);
      }
    }
  }

 private:
  using Patch = Vector<Vector<float, 8>, 2>;  // a lane's two rows by one packet

  INLINE static int index(int chunk, int half, int strip) { return (2 * chunk + half) * STRIPS + strip; }

  INLINE static Patch read(const Real* matrix, const Lane& lane, int strip, int chunk) {
    const u32 row = lane.row(strip), packet = lane.packet(chunk);
    const bool wanted = (ROWS == ROW_WARPS * STRIPS * 16 || row < ROWS) && lane.has_packet(chunk);
    Patch patch;
    if constexpr (BACKWARD) {
      UNROLLED(k, 8) {
        const Pair x = read_weights<2>(matrix, wanted, packet % GATES, packet / GATES * 8 + k, blockIdx.x / SLICES * ROWS + row);
        UNROLLED(i, 2) patch[i][k] = x[i];
      }
    } else {
      const u32 parcel = row / 2 / PARCEL_PAIRS, gate = parcel / (UNITS / 2) * PARCEL_PAIRS + row / 2 % PARCEL_PAIRS;
      const u32 unit = blockIdx.x * UNITS + parcel % (UNITS / 2) * 2;
      UNROLLED(i, 2) patch[i] = read_weights<8>(matrix, wanted, gate, unit + i, packet * 8);
    }
    return patch;
  }

  // What brings the warp's largest finite weight to the top of float16's range.
  INLINE static int scale_exponent(const Real* matrix, const Lane& lane) {
    u32 largest = 0;
#pragma unroll 4
    for (int i = 0; i < STRIPS * CHUNKS; ++i) {
      const Patch patch = read(matrix, lane, i / CHUNKS, i % CHUNKS);
      UNROLLED(k, 16) {
        const u32 bits = magnitude_bits(patch[k / 8][k % 8]);
        largest = max(largest, bits < 0x7f800000 ? bits : 0);
      }
    }
    return max(static_cast<int>(__reduce_max_sync(ALL_LANES, largest) >> 23) - 127 - 14, -126);
  }

  Words held[at_least_one(HELD)];
  Words* overflow;
  float scale;
};
