// Channels between any blocks of the chip, in global memory that starts out as zeros. All blocks run at once.
#pragma once
#include "tags.cuh"

#define GROUPING

template <class... P>
INLINE void open_channels() {}

template <class T>
INLINE T* in_channels(const Arguments& args, u64 offset) {
  return reinterpret_cast<T*>(args.channels + offset);
}

// The channels start with a word for each sequence's vote, and one that says that the loop has ended.
INLINE u32* votes(const Arguments& args) { return in_channels<u32>(args, 0); }

INLINE bool has_ended(const Arguments& args) {
  u32 ended = 0;
  if constexpr (UNTIL) peek(ended, votes(args) + BATCH);
  return UNTIL && __any_sync(ALL_LANES, ended);
}

// Whether every sequence is done after this step. A vote only grows, and one that is above `done` shows that the loop
// goes on. So a team that is not done waits for nobody.
INLINE bool all_done(const Arguments& args, u32 sequence, u32 step, bool going_on) {
  const u32 done = 2 * step + 2;
  sync_team();  // the team needs no more sums of this step
  if (member() == 0) post(votes(args) + sequence, done + going_on);
  if (going_on) return false;
  for (bool missing = true; missing;) {
    u32 least = ~0u, most = 0;
    UNROLLED(round, ceil_div(BATCH, 32)) {
      u32 vote;
      peek(vote, votes(args) + min(32 * round + member() % 32, BATCH - 1));
      least = min(least, vote), most = max(most, vote);
    }
    if (__any_sync(ALL_LANES, most > done)) return false;
    missing = __any_sync(ALL_LANES, least < done);
  }
  if (sequence == 0 && member() == 0) post(votes(args) + BATCH, 1u), *args.ran = step + 1;
  return true;
}

template <class P>
class Channel {
  static constexpr u32 PACKET_TAG = 1u << 30, SUM_TAG = 1, COLUMNS = BATCH * P::ROWS;

 public:
  static constexpr u32 COPIES = 1;  // of a packet

  INLINE static void put(const Arguments& args, u32 step, PacketPlace place, u32, Packet packet) {
    post(at(args, place), tagged<PACKET_TAG, 1>(packet, step));
  }

  INLINE static void put(const Arguments& args, u32 step, LetterPlace place, Letter letter) {
    post(at(args, place), tagged<SUM_TAG, 1>(letter, step));
  }

  // A panel's first `ask` of a step. `meanwhile` runs before anything waits for the operand.
  template <int N, class Place, class Work>
  INLINE static void begin(const Arguments& args, u32, Packet (&packets)[N], Place place, Work meanwhile) {
    ask(args, packets, place);
    meanwhile();
  }

  // Starts what `take` completes.
  template <class Item, int N, class Place>
  INLINE static void ask(const Arguments& args, Item (&items)[N], Place place) {
    UNROLLED(n, N) peek(items[n], at(args, place(n)));
  }

  // False if the loop has ended instead.
  template <int N, class Place>
  INLINE static bool take(const Arguments& args, u32 step, Packet (&packets)[N], Place place) {
    return await<PACKET_TAG, 1>(
        packets, step, [&](int n) { return at(args, place(n)); }, [&] { return has_ended(args); });
  }

  template <int N, class Place>
  INLINE static void take(const Arguments& args, u32 step, Letter (&letters)[N], Place place) {
    ask(args, letters, place);
    await<SUM_TAG, 1>(letters, step, [&](int n) { return at(args, place(n)); });
  }

 private:
  INLINE static Packet* at(const Arguments& args, PacketPlace place) {
    const auto [head, column, part, packet] = place;
    return in_channels<Packet>(args, P::PACKETS_AT) + ((head * COLUMNS + column) * P::PARTS + part) * P::PACKETS +
           packet;
  }

  INLINE static Letter* at(const Arguments& args, LetterPlace place) {
    const auto [head, column, slice, letter] = place;
    return in_channels<Letter>(args, P::LETTERS_AT) + ((head * COLUMNS + column) * P::SLICES + slice) * P::LETTERS +
           letter;
  }
};
