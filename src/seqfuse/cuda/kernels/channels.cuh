// How the blocks of the wide path reach each other: through small rings in global memory that never leave L2.
//
// There are no flags and no fences. Every 8 or 16 bytes carry a tag, a bit that flips each time their ring comes round,
// and a reader polls the data itself until the tag is that of its step. The rings start out as zeros.
#pragma once
#include "weights.cuh"

// Within a sweep, two slots are enough for the reason that cluster.cu gives. Between the layers of a wavefront the
// writer runs ahead, by up to LEAD steps.
constexpr int DEPTH = LAYERS > 1 ? LEAD : 2;
INLINE bool tag(int step) { return !(step & DEPTH); }

template <class T, int SIZE>
struct Ring {
  T slots[DEPTH][SIZE];
  INLINE T* slot(int step) { return slots[static_cast<u32>(step) % DEPTH]; }
};

// Sums on their way to another block's team, as float32 pairs with the tag in the last bit.
constexpr int LETTERS = SLICES * RECEIVED;
using PacketRing = Ring<Packet, TILE_PACKETS>;
using MailRing = Ring<u64, (SLICES > 1 || LAYERS > 1) ? BLOCKS * LETTERS * TEAM_THREADS : 16>;

// What goes into one product and what comes out of it, for one tile.
struct Channel {
  PacketRing packets;
  Vector<u64, 16> taken;  // [0]: of how many steps the sums have been taken; on a cache line of its own
  MailRing mail;
};
static_assert(sizeof(Channel) == CHANNEL_BYTES, "the planner's size of a channel is wrong");

INLINE void post_packet(PacketRing& ring, int step, int place, Packet packet) {
  packet[0] = (packet[0] & ~SPARE_BIT) | (tag(step) ? SPARE_BIT : 0);
  post(ring.slot(step) + place, packet);
}

// Gives the warps that multiply their packets. With several tiles, it asks for the next one's while this is multiplied.
class PacketReader {
 public:
  INLINE PacketReader(const Arguments& args, Channel* channels) : channels(channels), tiles(args.tiles), width(args.width) {
    if constexpr (EARLY) UNROLLED(chunk, CHUNKS) early[chunk] = {};
  }

  INLINE void take(Turn turn, Packet (&packets)[CHUNKS]) {
    if constexpr (EARLY) UNROLLED(chunk, CHUNKS) packets[chunk] = early[chunk];
    else ask(turn, packets);
    const u32 expected = tag(turn.step) ? SPARE_BIT : 0;
    const auto late = [&](int chunk) { return wanted(chunk) && (packets[chunk][0] & SPARE_BIT) != expected; };
    for (;;) {
      bool any_late = false;
      UNROLLED(chunk, CHUNKS) any_late |= late(chunk);
      if (!__any_sync(ALL_LANES, any_late)) break;
      UNROLLED(chunk, CHUNKS) if (late(chunk)) packets[chunk] = peek(place(turn, chunk));
    }
    UNROLLED(chunk, CHUNKS) packets[chunk][0] &= ~SPARE_BIT;
    if constexpr (EARLY) ask(turn.next(0, 1, tiles), early);
  }

 private:
  INLINE bool wanted(int chunk) const { return lane.has_packet(chunk) && lane.column < width; }
  INLINE Packet* place(Turn turn, int chunk) const { return channels[turn.tile].packets.slot(turn.step) + lane.place(chunk); }
  INLINE void ask(Turn turn, Packet (&packets)[CHUNKS]) const {
    UNROLLED(chunk, CHUNKS) packets[chunk] = wanted(chunk) ? peek(place(turn, chunk)) : Packet{};
  }

  Channel* channels;
  int tiles, width;
  Lane lane;
  Packet early[CHUNKS];
};

INLINE u64* letter_place(MailRing& mail, int step, int block, int letter, int index) {
  return mail.slot(step) + (block * LETTERS + letter) * TEAM_THREADS + index;
}

INLINE u64 seal(Pair x, int step) {
  return static_cast<u64>(__float_as_uint(x[1])) << 32 | (__float_as_uint(x[0]) & ~1u) | tag(step);
}

// Gives a thread of a team the sums that other blocks made for it, and asks for those of its next turn.
class MailReader {
 public:
  INLINE MailReader(const Arguments& args, const Seat& seat, Channel* channels)
      : channels(channels), seat(seat), tiles(args.tiles), wanted(seat.column < args.width) {}

  INLINE void take(Turn turn, Pair (&sums)[RECEIVED]) {
    const auto late = [&](int letter) { return wanted && (letters[letter] & 1) != tag(turn.step); };
    for (;;) {
      bool any_late = false;
      UNROLLED(letter, LETTERS) any_late |= late(letter);
      if (!__any_sync(ALL_LANES, any_late)) break;
      UNROLLED(letter, LETTERS) if (late(letter)) ask(turn, letter);
    }
    UNROLLED(letter, LETTERS) {
      const Pair x = {__uint_as_float(letters[letter] & ~1u), __uint_as_float(letters[letter] >> 32)};
      sums[letter % RECEIVED] = letter < RECEIVED ? x : sums[letter % RECEIVED] + x;
    }
    if (wanted) UNROLLED(letter, LETTERS) ask(turn.next(seat.team, TEAMS, tiles), letter);
  }

 private:
  INLINE void ask(Turn turn, int letter) {
    letters[letter] = peek(letter_place(channels[turn.tile].mail, turn.step, blockIdx.x, letter, seat.index));
  }

  Channel* channels;
  const Seat& seat;
  int tiles;
  bool wanted;
  u64 letters[LETTERS] = {};
};
