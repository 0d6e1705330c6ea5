// The life of a block that multiplies. Products that can run at the same time form a round. A block has a panel of one
// weight of each round, and serves the rounds in turn.
//
// Its eight warps are SPLITS along the depth by the rest along the width. A warp has CHUNKS of 32 along the depth and
// STRIPS of 16 along the width. Eight columns are a tile, the narrow operand of an mma. A block serves one tile in each
// of its TURNS, so some sequences go on while others are multiplied.
#pragma once
#include "chain_exchange.cuh"
#include "chain_weights.cuh"

template <class P>
class Panel {
  static constexpr u32 PAIRS_OF_WARP = 8 * P::STRIPS, PAIRS = PRODUCT_WARPS / P::SPLITS * PAIRS_OF_WARP;
  static constexpr u32 PANELS = P::HEADS * P::SLICES * P::ACROSS;
  static constexpr u32 COLUMNS = 8, PIECES = P::PARTS * P::CHUNKS;  // of a tile, and packets of a lane
  using Partials = Pair[P::SPLITS][COLUMNS][PAIRS + 2];  // the padding spreads a warp's columns over the banks

 public:
  // `block` counts from the product's first.
  INLINE explicit Panel(u32 block) : panel(block % PANELS), first_column(block / PANELS * P::TURNS * COLUMNS) {}

  INLINE void keep(const Arguments& args) const { Weights<P>::keep(args, panel); }

  // False if the loop has ended instead.
  INLINE bool serve(const Arguments& args, u32 step) const {
    Weights<P> weights(args, panel);
    u32 asked = first_column;
    const auto place = [&](int n) { return place_of(asked, n); };
    Packet packets[PIECES];
    Channel<P>::begin(args, step, packets, place, [&] { weights.split_early(); });
#pragma unroll 1
    for (u32 turn = 0; turn < P::TURNS && (P::TURNS == 1 || asked < columns()); ++turn) {
      if (!Channel<P>::take(args, step, packets, place)) return false;
      Packet operands[PIECES];
      assign(operands, packets);
      asked += COLUMNS;
      if (turn + 1 < P::TURNS) Channel<P>::ask(args, packets, place);
      multiply(weights, operands);
      __syncthreads();
      post_sums(args, asked - COLUMNS, step);
      __syncthreads();  // all products have their partial sums in one place
    }
    return true;
  }

 private:
  INLINE static u32 columns() { return seated() * P::ROWS; }
  INLINE u32 head() const { return panel / P::ACROSS / P::SLICES; }
  INLINE u32 slice() const { return panel / P::ACROSS % P::SLICES; }
  INLINE static u32 split() { return threadIdx.x / 32 % P::SPLITS; }
  INLINE static Partials& partials() { return *in_block<Partials>(0); }

  // A lane past the last column or the last packet reads that one again. Its sums are dropped, or its weights are zero.
  INLINE PacketPlace place_of(u32 tile_start, u32 piece) const {
    constexpr u32 SLICE_PACKETS = 4 * P::CHUNKS * P::SPLITS;
    const u32 packet = slice() * SLICE_PACKETS + (split() * P::CHUNKS + piece % P::CHUNKS) * 4 + threadIdx.x % 4;
    return {head(), min(tile_start + threadIdx.x % 32 / 4, columns() - 1), piece / P::CHUNKS,
            P::PACKETS % SLICE_PACKETS ? min(packet, P::PACKETS - 1u) : packet};
  }

  // High by high, and with two parts also low weights by high operands, and high weights by low operands.
  INLINE static void multiply(const Weights<P>& weights, Packet (&operands)[PIECES]) {
    constexpr int CHAINS = P::STRIPS <= 2 ? 2 : 1;  // so that few mmas wait for the one before
    const u32 g = threadIdx.x % 32 / 4, q = threadIdx.x % 4;
    const float scale = common_scale<false>(operands) * 0x1p14f * Weights<P>::scale();
    Pair scales;  // of this lane's two columns
    UNROLLED(s, 2) scales[s] = __shfl_sync(ALL_LANES, scale, 8 * q + 4 * s);
    float sums[P::STRIPS][P::PARTS][CHAINS][4] = {};
    UNROLLED(chunk, P::CHUNKS)
      UNROLLED(half, 2)
        UNROLLED(strip, P::STRIPS) {
          Words parts[P::PARTS];
          weights.get(parts, chunk, half, strip);
          UNROLLED(term, 2 * P::PARTS - 1) {
            const Packet& operand = operands[term / 2 * P::CHUNKS + chunk];
            mma<false>(sums[strip][term > 0][(term ? term : half) % CHAINS], parts[term % 2], operand[2 * half],
                       operand[2 * half + 1]);
          }
        }
    UNROLLED(strip, P::STRIPS)
      UNROLLED(s, 2) {
        const auto part = [&](int n) {
          const auto& chains = sums[strip][n];
          const Pair first = {chains[0][s], chains[0][2 + s]};
          return CHAINS == 1 ? first : first + Pair{chains[CHAINS - 1][s], chains[CHAINS - 1][2 + s]};
        };
        const Pair sum = P::PARTS == 1 ? part(0) : part(0) + part(P::PARTS - 1) * both(1 / LOW_SCALE);
        partials()[split()][2 * q + s][threadIdx.x / 32 / P::SPLITS * PAIRS_OF_WARP + 8 * strip + g] =
            sum * both(0x1p-28f) * both(scales[s]);
      }
  }

  INLINE void post_sums(const Arguments& args, u32 start, u32 step) const {
#pragma unroll 4
    for (u32 round = 0; round < ceil_div(COLUMNS * PAIRS, THREADS); ++round) {
      const u32 index = round * THREADS + threadIdx.x, column = index / PAIRS, pair = index % PAIRS;
      const u32 letter = panel % P::ACROSS * PAIRS + pair;
      if (column >= COLUMNS || start + column >= columns() || letter >= P::LETTERS) continue;
      Pair sum = partials()[0][column][pair];
      UNROLLED(other, P::SPLITS - 1) sum = sum + partials()[other + 1][column][pair];
      Channel<P>::put(args, step, LetterPlace{head(), start + column, slice(), letter},
                      Letter{__float_as_uint(sum[0]), __float_as_uint(sum[1])});
    }
  }

  u32 panel, first_column;
};

// P are all products, round by round. Each has the BLOCKS from its FIRST_BLOCK on.
template <class... P>
INLINE void serve_products(const Arguments& args, u32 block) {
  ((block - P::FIRST_BLOCK < P::BLOCKS ? Panel<P>(block - P::FIRST_BLOCK).keep(args) : void()), ...);
  for (u32 step = 0; step < args.steps; ++step) {
    settle(block);  // or the addresses of all products would stay in registers
    if (!((block - P::FIRST_BLOCK >= P::BLOCKS || Panel<P>(block - P::FIRST_BLOCK).serve(args, step)) && ...)) return;
  }
}
