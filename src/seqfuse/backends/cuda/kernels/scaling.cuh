// Eight float32 numbers as a packet of float16, which has TF32's precision but not its range.
//
// They are scaled until every one is below 2. That frees the top bit of each exponent, and seven of those eight bits
// carry the scale. The eighth, bit 30 of the first word, is left to the channel.
#pragma once
#include "numbers.cuh"

using Packet = Words;

// A scaled packet stands for its numbers times 4^(code - 64). Its free bits hold code ^ PLAIN. MODEST numbers, such as
// an LSTM's h, seldom need a scale, and then the packet is plain float16 that nobody has to decode.
constexpr u32 FREE_BITS = 0x40004000, NOT_FINITE = 127;
template <bool MODEST>
constexpr u32 PLAIN = MODEST ? 64 : 0;

INLINE int code_shift(int word) { return word ? 15 - word : 11; }

// Where 11 bits are too few, a number has a second, `low` part: what float16 left out of it, times LOW_SCALE.
constexpr float LOW_SCALE = 2048.0f;

INLINE u32 pack_part(Pair x, bool low) {
  const u32 high = pack_half(x);
  return low ? pack_half((x + unpack_half(high) * both(-1.0f)) * both(LOW_SCALE)) : high;
}

// The search for a scale of weights, in magnitude_bits. An infinity or NaN must not take the range from the others.
INLINE u32 larger_finite(u32 largest, float x) {
  const u32 bits = magnitude_bits(x);
  return bits < 0x7f800000 ? max(largest, bits) : largest;
}

INLINE int exponent_of(u32 bits) { return static_cast<int>(bits >> 23) - 127; }

template <bool MODEST>
INLINE Packet scaled(const Vector<Pair, 4>& x, bool low = false) {
  u32 largest = 0;
  UNROLLED(w, 4) largest = max(largest, max(magnitude_bits(x[w][0]), magnitude_bits(x[w][1])));
  Packet packet;
  if (MODEST && (largest == 0 || (largest >= magnitude_bits(0x1p-11f) && largest <= magnitude_bits(1.99f)))) {
    UNROLLED(w, 4) packet[w] = pack_part(x[w], low);
    return packet;
  }
  const u32 code = min(((largest >> 23) + 3) / 2, NOT_FINITE), marked = code ^ PLAIN<MODEST>;
  const u32 marks = (marked & 15) | (marked >> 4 << 16);
  const Pair shrink = both(power_of_two(128 - 2 * static_cast<int>(code)));
  UNROLLED(w, 4) packet[w] = (pack_part(x[w] * shrink, low) & ~FREE_BITS) | (marks << code_shift(w) & FREE_BITS);
  return packet;
}

// 64 times the code, which is how the bits add up from their place in a byte.
template <bool MODEST>
INLINE int code_of(Packet packet) {
  const u32 first = odd_bytes(packet[0], packet[1]) & 0x40404040, second = odd_bytes(packet[2], packet[3]) & 0x40404040;
  const u32 code = dot_bytes(first, 0x10010008, dot_bytes(second, 0x40042002, 0)) ^ 64 * PLAIN<MODEST>;
  const bool plain_zeros = MODEST && !((packet[0] | packet[1] | packet[2] | packet[3]) & 0x7fff7fff);
  return plain_zeros ? 0 : code;  // they must not outweigh tiny numbers
}

// Brings all that a warp holds of a sequence, in LANES neighbouring lanes, to one scale, and returns this lane's.
template <bool MODEST, int LANES = 4, int N>
INLINE float common_scale(Packet (&packets)[N]) {
  if constexpr (MODEST) {
    u32 marks = 0;
    UNROLLED(i, N)
      UNROLLED(w, 4) marks |= packets[i][w];
    if (!__any_sync(ALL_LANES, marks & FREE_BITS)) return 1.0f;
  }
  constexpr int HEADROOM = 14;  // the largest numbers go to the top of float16's range
  int codes[N], top = 8 * 64;   // any lower, and the scale would not be a normal float
  UNROLLED(i, N) top = max(top, codes[i] = code_of<MODEST>(packets[i]));
  UNROLLED(round, LANES == 4 ? 2 : 5) top = max(top, __shfl_xor_sync(ALL_LANES, top, 1 << round));
  UNROLLED(i, N) {
    const u32 factors =
        max(codes[i] + 32 * (15 + HEADROOM) - top, 0) * 0x00200020;  // twice 2^HEADROOM / 4^(top - code)
    UNROLLED(w, 4) packets[i][w] = multiply_halves(packets[i][w] & ~FREE_BITS, factors);
  }
  return top == 64 * NOT_FINITE ? __uint_as_float(~0u) : power_of_two(top / 32 - 128 - HEADROOM);
}
