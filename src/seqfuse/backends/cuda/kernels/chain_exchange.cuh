// A team's side of a large product: it sends the operand, and receives the sums.
//
// P, as in chain_sizes.cuh, multiplies [HEADS, columns, DEPTH] by [HEADS, DEPTH, WIDTH]. A sequence has ROWS columns.
// With two PARTS, a number is the sum of two float16s, which keeps float32's precision.
//
// A channel needs one slot only. A team sends a product's next operand after all its threads have received the sums of
// the last, and those exist only once that operand has been read.
#pragma once
#include "chain_team.cuh"
#include "scaling.cuh"

using Letter = Vector<u32, 2>;  // two neighbouring sums

struct PacketPlace {
  u32 head, column, part, packet;
};

struct LetterPlace {
  u32 head, column, slice, letter;  // the sums are over one of the SLICES of the depth
};

#include CHANNELS  // chain_in_cluster.cuh or chain_through_l2.cuh

// `operand` is [HEADS, ROWS, DEPTH] in shared memory. Threads that would be idle take over some of the COPIES.
//
// A packet has four numbers from each half of its chunk. So the weights that four lanes need for one mma lie side by
// side, and a load of them uses whole sectors.
template <class P>
INLINE void send(const Arguments& args, u32 step, const float* operand) {
  constexpr u32 COUNT = P::HEADS * P::ROWS * P::PACKETS, COPIES = Channel<P>::COPIES;
  constexpr u32 SENDERS = TEAM / COUNT < COPIES ? at_least_one(TEAM / COUNT) : COPIES;
  UNROLLED(round, ceil_div(COUNT, TEAM)) {
    const u32 index = round * TEAM + member(), sender = SENDERS > 1 ? index / COUNT : 0;
    const u32 row = (index - sender * COUNT) / P::PACKETS, packet = index % P::PACKETS;
    if (index >= COUNT * SENDERS) break;
    const float* numbers = operand + row * P::DEPTH;
    Vector<Pair, 4> x;
    UNROLLED(half, 2) {
      // Past the DEPTH the weights are zero, so the last numbers may as well be sent again.
      const u32 k = packet / 4 * 32 + half * 16 + packet % 4 * 4;
      if constexpr (P::DEPTH % 4) {
        UNROLLED(i, 4) x[2 * half + i / 2][i % 2] = numbers[min(k + i, P::DEPTH - 1u)];
      } else {
        const auto run = *reinterpret_cast<const Vector<Pair, 2>*>(numbers + min(k, P::DEPTH - 4u));
        UNROLLED(w, 2) x[2 * half + w] = run[w];
      }
    }
    UNROLLED(part, P::PARTS) {
      const PacketPlace place = {row / P::ROWS, seat() * P::ROWS + row % P::ROWS, u32(part), packet};
      const Packet sent = scaled<false>(x, part);
      UNROLLED(n, ceil_div(COPIES, SENDERS))
        if (const u32 copy = n * SENDERS + sender; copy < COPIES) Channel<P>::put(args, step, place, copy, sent);
    }
  }
}

// `sums` is [HEADS, ROWS, WIDTH]. Where that has several rows, WIDTH is even.
template <class P, int N>
INLINE void receive(const Arguments& args, u32 step, float (&sums)[N]) {
  Letter letters[N / 2 * P::SLICES];
  Channel<P>::take(args, step, letters, [](u32 n) {
    const u32 i = element(P::HEADS * P::ROWS * P::WIDTH, n / P::SLICES * 2);
    const u32 row = P::HEADS * P::ROWS > 1 ? i / P::WIDTH : 0;
    return LetterPlace{row / P::ROWS, seat() * P::ROWS + row % P::ROWS, n % P::SLICES, (i - row * P::WIDTH) / 2};
  });
  UNROLLED(j, N) {
    sums[j] = __uint_as_float(letters[j / 2 * P::SLICES][j % 2]);
    UNROLLED(slice, P::SLICES - 1) sums[j] += __uint_as_float(letters[j / 2 * P::SLICES + slice + 1][j % 2]);
  }
}
