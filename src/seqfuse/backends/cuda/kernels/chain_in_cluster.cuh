// Channels inside a cluster. A block writes straight into its receiver's shared memory, and a barrier there counts the
// bytes. A receiver waits for all that is sent to it, so no block ends too soon.
#pragma once

#define GROUPING CLUSTER_OF(GROUP_BLOCKS)

template <class P>
class Channel {
  static constexpr u32 SLICE_PACKETS = 4 * P::CHUNKS * P::SPLITS, LETTERS = P::HEADS * P::ROWS * P::SLICES * P::LETTERS;

  // Of a panel. The padding spreads a warp's columns over the banks.
  struct Operand {
    Barrier filled;
    Packet packets[SEATS * P::ROWS][P::PARTS * SLICE_PACKETS | 4];
  };

  // Of a team.
  struct Sums {
    Barrier filled;
    Letter letters[P::HEADS][P::ROWS][P::SLICES][P::LETTERS];
  };

 public:
  static constexpr u32 COPIES = P::ACROSS;  // of a packet: one for each panel of its head and slice

  INLINE static void open() {
    const bool for_operand = threadIdx.x == 0 && panel() < P::BLOCKS;
    const bool for_sums = member() == 0 && blockIdx.x < ROW_BLOCKS && team() < TEAMS;
    if (for_operand) operand().filled.init(1);
    if (for_sums) sums(team()).filled.init(1);
    __syncthreads();
    if (for_operand) expect_operand();
    if (for_sums) expect_sums();
  }

  INLINE static void put(const Arguments&, u32, PacketPlace place, u32 copy, Packet packet) {
    const u32 first = ROW_BLOCKS + P::FIRST_BLOCK + (place.head * P::SLICES + place.packet / SLICE_PACKETS) * COPIES;
    send_to(first + (copy + blockIdx.x) % COPIES, &at(place), packet, &operand().filled);
  }

  INLINE static void put(const Arguments&, u32, LetterPlace place, Letter letter) {
    const u32 seat = place.column / P::ROWS;
    send_to(seat / TEAMS, &at(place), letter, &sums(seat % TEAMS).filled);
  }

  // A panel's first `ask` of a step. `meanwhile` runs before anything waits for the operand.
  template <int N, class Place, class Work>
  INLINE static void begin(const Arguments& args, u32 step, Packet (&packets)[N], Place place, Work meanwhile) {
    meanwhile();
    operand().filled.wait(step & 1);
    if (threadIdx.x == 0) expect_operand();
    ask(args, packets, place);
  }

  template <int N, class Place>
  INLINE static void ask(const Arguments&, Packet (&packets)[N], Place place) {
    UNROLLED(n, N) packets[n] = at(place(n));
  }

  template <int N, class Place>
  INLINE static bool take(const Arguments&, u32, Packet (&)[N], Place) {
    return true;
  }

  template <int N, class Place>
  INLINE static void take(const Arguments&, u32 step, Letter (&letters)[N], Place place) {
    sums(team()).filled.wait(step & 1);
    UNROLLED(n, N) letters[n] = at(place(n));
    if (member() == 0) expect_sums();
  }

 private:
  INLINE static u32 panel() { return blockIdx.x - ROW_BLOCKS - P::FIRST_BLOCK; }
  INLINE static Operand& operand() { return *in_block<Operand>(P::PACKETS_AT); }
  INLINE static Sums& sums(u32 team) { return *in_block<Sums>(STAGED_BYTES + team * TEAM_BYTES + P::LETTERS_AT); }

  INLINE static Packet& at(PacketPlace place) {
    return operand().packets[place.column][place.part * SLICE_PACKETS + place.packet % SLICE_PACKETS];
  }

  INLINE static Letter& at(LetterPlace place) {
    return sums(place.column / P::ROWS % TEAMS).letters[place.head][place.column % P::ROWS][place.slice][place.letter];
  }

  INLINE static void expect_operand() {
    const u32 packets = min(SLICE_PACKETS, P::PACKETS - panel() / COPIES % P::SLICES * SLICE_PACKETS);
    operand().filled.arrive_expecting(seated() * P::ROWS * P::PARTS * packets * sizeof(Packet));
  }

  INLINE static void expect_sums() { sums(team()).filled.arrive_expecting(LETTERS * sizeof(Letter)); }
};

template <class... P>
INLINE void open_channels() {
  (Channel<P>::open(), ...);
  sync_cluster();
}
