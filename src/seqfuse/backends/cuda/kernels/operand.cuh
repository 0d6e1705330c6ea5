// The two ways for a warp to multiply. Each calls put(tile, s, rows, sums) with a lane's sums for one of its tiles,
// where `s` and `rows` count from its first sequence and its first row.
#pragma once
#include "arguments.cuh"

constexpr bool BFLOAT = SAME<Operand, BFloat>;

// One tile is an mma's narrow operand, and the weights are its wide one. This has the shortest latency.
class OneTile {
 public:
  INLINE OneTile(Packet (&tiles)[1][PIECES], const Arguments& args) : packets(tiles[0]), scale(align_scales(packets)) {
    if constexpr (!CLUSTERED)
      UNROLLED(piece, PIECES) packets[piece][1] = fresh(packets[piece][1], args);  // to join the untagged word
  }

  INLINE static u32 first_column(const Lane& lane) { return 2 * lane.q; }
  INLINE static u32 first_row(const Lane& lane) { return lane.row(0, 0); }

  template <class Put, class Done>
  INLINE void times(const Weights& weights, Put put, Done done_with_packets) const {
    // Four mmas that do not depend on each other hide their latency. More would only take registers.
    constexpr int BATCH = STRIPS % 4 == 0 ? 4 : STRIPS;
    constexpr int CHAINS = BATCH >= 3 ? 1 : BATCH == 2 || CHUNKS == 1 ? 2 : 4;
    Pair scales;
    if constexpr (SCALED)
      UNROLLED(s, 2) scales[s] = __shfl_sync(ALL_LANES, scale, threadIdx.x % 4 * 8 + 4 * s) * weights.scale;
    UNROLLED(batch, STRIPS / BATCH) {
      float chains[BATCH][CHAINS][4] = {}, lows[BATCH][2][4] = {};
      UNROLLED(chunk, CHUNKS)
        UNROLLED(half, 2)
          UNROLLED(strip, BATCH) {
            const auto add = [&](float (&sums)[4], int weights_part, int packet_part) {
              const Packet& packet = packets[chunk * PARTS + packet_part];
              const Words fragment = weights.fragment(chunk * PARTS + weights_part, half, batch * BATCH + strip);
              mma<BFLOAT>(sums, fragment, packet[2 * half], packet[2 * half + 1]);
            };
            add(chains[strip][(2 * chunk + half) % CHAINS], 0, 0);
            if constexpr (PARTS > 1) add(lows[strip][0], 0, 1), add(lows[strip][BATCH < 3], 1, 0);
          }
      if (batch == STRIPS / BATCH - 1) done_with_packets();
      UNROLLED(twins, BATCH / TWINS)
        UNROLLED(s, 2) {
          Vector<Pair, TWINS> sums;
          UNROLLED(twin, TWINS)
            UNROLLED(row, 2) {
              const auto& own = chains[twins * TWINS + twin];
              float sum = own[0][2 * row + s];
              UNROLLED(chain, CHAINS - 1) sum += own[chain + 1][2 * row + s];
              const auto& low = lows[twins * TWINS + twin];
              if constexpr (PARTS > 1) sum += (low[0][2 * row + s] + low[1][2 * row + s]) * (1 / LOW_SCALE);
              sums[twin][row] = SCALED ? sum * scales[s] : sum;
            }
          put(0, s, (batch * BATCH + twins * TWINS) * 16, sums);
        }
    }
  }

 private:
  Packet (&packets)[PIECES];
  float scale;
};

// Two tiles are the wide operand, and the weights the narrow one. They share a turn's bookkeeping and its reads of the
// weights in shared memory, and the sums come out in the order that they are stored in. Numbers have one part only.
class TwoTiles {
 public:
  // Copies the packets, so their registers are free for the next ones.
  INLINE TwoTiles(Packet (&tiles)[2][PIECES], const Arguments& args) {
    UNROLLED(tile, 2) {
      scales[tile] = align_scales(tiles[tile]);
      UNROLLED(chunk, CHUNKS)
        UNROLLED(w, 4) operands[chunk][w / 2][w % 2 * 2 + tile] = fresh(tiles[tile][chunk][w], args);
    }
  }

  INLINE static u32 first_column(const Lane& lane) { return lane.column; }
  INLINE static u32 first_row(const Lane& lane) { return lane.row(0, 0) - lane.column + 2 * lane.q; }

  template <class Put, class Done>
  INLINE void times(const Weights& weights, Put put, Done) const {
    constexpr int BATCH = STRIPS % 2 == 0 ? 2 : STRIPS == 3 ? 3 : 1;
    UNROLLED(batch, STRIPS / BATCH) {
      float sums[BATCH][2][4] = {};
      UNROLLED(chunk, CHUNKS)
        UNROLLED(half, 2)
          UNROLLED(strip, BATCH) {
            const Words fragment = weights.fragment(chunk, half, batch * BATCH + strip);
            UNROLLED(i, 2) mma<BFLOAT>(sums[strip][i], operands[chunk][half], fragment[2 * i], fragment[2 * i + 1]);
          }
      UNROLLED(strip, BATCH)
        UNROLLED(i, 2)
          UNROLLED(tile, 2) {
            const Pair pair = {sums[strip][i][2 * tile], sums[strip][i][2 * tile + 1]};
            put(tile, 0, (batch * BATCH + strip) * 16 + 8 * i,
                SCALED ? pair * both(scales[tile] * weights.scale) : pair);
          }
    }
  }

 private:
  Words operands[CHUNKS][2];
  Pair scales;
};

using Tiles = typename Choose<TILES_PER_MMA == 1, OneTile, TwoTiles>::Type;
