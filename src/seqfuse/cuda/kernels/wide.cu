// The wide path. The weights spread over the whole chip, under a cooperative launch, and packets travel through L2.
//
// With SLICES > 1, a block multiplies only a slice of the packets, for the units of SLICES blocks, and mails them the
// sums. That is a second trip through L2, but the backward pass, which has GATES times the packets, reads far less.
//
// With LAYERS > 1, the layers of a stack run at once, as a wavefront. Between each two stands another set of blocks
// that only multiplies: what one layer passes on, by weight_ih, for the other.
//
// Grid: (BLOCKS, groups of sequences, products). Products are the sweeps' own, then those between them. Sweeps come in
// the order that data flows: backward, the top layer is the first.
#include "channels.cuh"
#include "product.cuh"
#include PASS  // forward.cuh or backward.cuh

struct Shared {
  Overflow overflow;
  Partials partials;
  Packer packer;
  TeamMemory teams;
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the planner's count of shared memory is too low");

constexpr int RELAY_THREADS = 128;
constexpr bool WAVEFRONT = LAYERS > 1;

INLINE Channel* channels_of(const Arguments& args, int product) {
  return static_cast<Channel*>(args.channels) + (product * gridDim.y + blockIdx.y) * args.tiles;
}

// The life of a thread that adds up a block's partial sums and mails them.
INLINE void relay(const Arguments& args, int thread, Partials& partials, Channel* channels) {
  constexpr int SUMS = LETTERS * TEAM_THREADS, ROUNDS = ceil_div(SUMS, RELAY_THREADS);
  const int steps = args.steps, tiles = args.tiles, width = args.width, slice = blockIdx.x % SLICES;
  for (Turn turn = {0, 0}; turn.step < steps; turn = turn.next(0, 1, tiles)) {
    const int team = static_cast<u32>(turn.tile) % TEAMS;
    partials.wait(team, RELAY_THREADS);
    UNROLLED(round, ROUNDS) {
      const u32 i = round * RELAY_THREADS + thread, n = i / TEAM_THREADS, index = i % TEAM_THREADS;
      const int column = index / (UNITS / 2), row = n * UNITS + index % (UNITS / 2) * 2;
      if ((SUMS % RELAY_THREADS == 0 || i < SUMS) && column < width) {
        const int block = BACKWARD ? blockIdx.x - slice + n : blockIdx.x, letter = BACKWARD ? slice : n;
        post(letter_place(channels[turn.tile].mail, turn.step, block, letter, index), seal(partials.sum(team, column, row), turn.step));
      }
    }
    partials.release(team);
  }
}

class WideLink {
 public:
  INLINE WideLink(const Arguments& args, const Seat& seat, Shared& shared, Channel* own)
      : shared(shared), seat(seat), width(args.width), tiles(args.tiles), own(own),
        inward(channels_of(args, LAYERS - 1 + blockIdx.z)), outward(channels_of(args, LAYERS + blockIdx.z)),
        own_mail(args, seat, own), feed_mail(args, seat, inward) {}

  INLINE void publish(Turn turn, const Pair (&values)[SENT]) { send(own, turn, values); }

  INLINE void receive(Turn turn, Pair (&sums)[RECEIVED]) {
    if constexpr (SLICES > 1) own_mail.take(turn, sums);
    else shared.partials.take(seat, sums);
    // These sums needed packets from every thread of the sweep, so all have taken the feed that came before them.
    if (fed() && blockIdx.x == 0 && seat.index == 0) post(&inward[turn.tile].taken[0], turn.step + BACKWARD);
  }

  INLINE bool fed() const { return WAVEFRONT && blockIdx.z > 0; }
  INLINE bool feeds() const { return WAVEFRONT && blockIdx.z < LAYERS - 1; }

  INLINE void take_feed(Turn turn, Pair (&sums)[RECEIVED]) {
    if constexpr (WAVEFRONT) feed_mail.take(turn, sums);
  }

  // This is the only brake in a wavefront. The blocks between two layers need none, as they cannot overtake us.
  INLINE void pass_on(Turn turn, const Pair (&values)[SENT]) {
    while (__any_sync(ALL_LANES, taken + LEAD <= turn.step)) taken = peek(&outward[turn.tile].taken[0]);
    send(outward, turn, values);
    taken = peek(&outward[turn.next(seat.team, TEAMS, tiles).tile].taken[0]);
  }

 private:
  INLINE void send(Channel* channels, Turn turn, const Pair (&values)[SENT]) {
    shared.packer.pack<true>(seat, values, [&](int place, Packet packet, int copy) {
      if (copy == 0 && seat.column < width) post_packet(channels[turn.tile].packets, turn.step, place, packet);
    });
  }

  Shared& shared;
  const Seat& seat;
  int width, tiles;
  Channel *own, *inward, *outward;
  MailReader own_mail, feed_mail;
  int taken = 0;
};

KERNEL(THREADS) wide(const __grid_constant__ Arguments args) {
  Shared& shared = *static_cast<Shared*>(shared_memory());
  const bool between = WAVEFRONT && blockIdx.z >= LAYERS;
  const Sweep& sweep = args.sweeps[between ? blockIdx.z - LAYERS + 1 : blockIdx.z];
  Channel* channels = channels_of(args, blockIdx.z);
  const int readers = between || SLICES > 1 ? RELAY_THREADS : TEAM_THREADS;
  if (threadIdx.x == 0) shared.partials.init(readers);
  __syncthreads();

  // Where a block both relays and applies the cell, the relay has the last warpgroup. Otherwise it takes the teams' place.
  if (threadIdx.x < PRODUCT_THREADS) {
    resize_registers<LAUNCH_REGISTERS, PRODUCT_REGISTERS>();
    multiply(args, between ? sweep.feed_weight : sweep.weight_hh, PacketReader(args, channels), shared.overflow, shared.partials, readers);
  } else if (SLICES > 1 && threadIdx.x >= THREADS - RELAY_THREADS) {
    resize_registers<LAUNCH_REGISTERS, RELAY_REGISTERS>();
    relay(args, threadIdx.x - (THREADS - RELAY_THREADS), shared.partials, channels);
  } else {
    resize_registers<LAUNCH_REGISTERS, CELL_REGISTERS>();
    const Seat seat(threadIdx.x - PRODUCT_THREADS);
    if (between) {
      if (SLICES == 1 && seat.thread < RELAY_THREADS) relay(args, seat.thread, shared.partials, channels);
    } else if (seat.thread < CELL_THREADS && seat.team < args.tiles) {
      run_cells(args, sweep, seat, shared.teams, WideLink(args, seat, shared, channels));
    }
  }
}
