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
#include PRODUCT  // product.cuh or staged.cuh
#include PASS     // forward.cuh or backward.cuh

struct Shared {
  ProductMemory product;
  Partials partials;
  Packer packer;
  TeamMemory teams;
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the planner's count of shared memory is too low");

constexpr int RELAY_THREADS = 128;
constexpr bool WAVEFRONT = LAYERS > 1;

// Mostly a layer passes on the very values that it publishes for itself, and its neighbour can read those packets.
constexpr bool ONE_STREAM = BACKWARD ? SLOTS == GATES : !RESETS && !MASKED && !DROPOUT;

// The life of a thread that adds up a block's partial sums and mails them.
INLINE void relay(const Arguments& args, u32 thread, Partials& partials, Slot* slots) {
  constexpr int SUMS = LETTERS * TEAM_THREADS;
  const u32 slice = blockIdx.x % SLICES;
  const Places<Letter> mail(slots->mail + letter_index(blockIdx.x - slice, slice, 0));
  const u32 steps = args.steps();
  for (Turn turn = {0, 0}; turn.step < steps; turn = turn.next(0, 1, args.tiles)) {
    const u32 bin = turn.tile % BINS;
    partials.wait(bin, RELAY_THREADS);
    UNROLLED(round, ceil_div(SUMS, RELAY_THREADS)) {
      const u32 i = round * RELAY_THREADS + thread % RELAY_THREADS, parcel = i / TEAM_THREADS, index = i % TEAM_THREADS;
      if ((SUMS % RELAY_THREADS == 0 || i < SUMS) && index / (UNITS / 2) < args.width) {
        const Parcel sums = partials.sum(bin, index / (UNITS / 2), index % (UNITS / 2), parcel);
        Letter letter;
        UNROLLED(n, 2 * PARCEL_PAIRS) letter[n] = __float_as_uint(sums[n / 2][n % 2]);
        // Backward, each parcel is another block's. Forward, they are the gates of one.
        post_tagged<1>(mail[turn] + (BACKWARD ? letter_index(parcel, 0, index) : i), letter, turn.step);
      }
    }
    partials.release(bin);
  }
}

class WideLink {
 public:
  INLINE WideLink(const Arguments& args, const ThreadCoord& coord, Shared& shared)
      : args(args),
        coord(coord),
        shared(shared),
        own(own_slots()->packets),
        outward(outward_slots()->packets),
        own_mail(args, coord, own_slots()),
        feed_mail(args, coord, inward_slots()),
        brake(outward_slots()->taken + threadIdx.x % 32) {}

  INLINE void publish(Turn turn, const Pair (&values)[SENT]) { send(own, turn, values); }

  INLINE void receive(Turn turn, Pair (&sums)[RECEIVED]) {
    if constexpr (SLICES > 1) {
      own_mail.take(turn, sums);
      settle(sums[0]);
      own_mail.ask(turn.next(coord.team, TEAMS, args.tiles));
    } else {
      shared.partials.take(coord, turn.tile, sums);
    }
    // These sums needed packets from every thread of the sweep, so all have taken the feed that came before them.
    if (fed() && blockIdx.x == 0 && coord.index < 32)
      post(inward_slots()[turn.tile * DEPTH].taken + coord.index, turn.step + BACKWARD);
  }

  INLINE bool fed() const { return WAVEFRONT && blockIdx.z > 0; }

  INLINE void begin(Turn turn, Pair (&sums)[RECEIVED]) {
    // This is the only brake in a wavefront. The blocks between two layers need none, as they cannot overtake us.
    if (feeds())
      while (__any_sync(ALL_LANES, taken + LEAD <= turn.step)) peek(taken, brake[{0, turn.tile}]);
    if (fed()) feed_mail.take(turn, sums);
  }

  INLINE void look_ahead(Turn turn) {
    if (feeds()) peek(taken, brake[{0, turn.tile}]);
    if (fed()) feed_mail.ask(turn);
  }

  INLINE void pass_on(Turn turn, const Pair (&values)[SENT]) {
    if (!ONE_STREAM && feeds()) send(outward, turn, values);
  }

 private:
  INLINE bool feeds() const { return WAVEFRONT && blockIdx.z < LAYERS - 1; }
  INLINE Slot* own_slots() const { return channels_of(args, blockIdx.z); }
  INLINE Slot* inward_slots() const { return channels_of(args, LAYERS - 1 + blockIdx.z); }
  INLINE Slot* outward_slots() const { return channels_of(args, LAYERS + blockIdx.z); }

  INLINE void send(const Places<Packet>& places, Turn turn, const Pair (&values)[SENT]) {
    shared.packer.pack<true>(coord, values, [&](u32 place, Packet packet, u32 copy) {
      if (copy == 0 && coord.column < args.width) post_tagged<SPARE_BIT>(places[turn] + place, packet, turn.step);
    });
  }

  const Arguments& args;
  const ThreadCoord& coord;
  Shared& shared;
  Places<Packet> own, outward;
  MailReader own_mail, feed_mail;
  Places<u32> brake;
  u32 taken = 0;
};

KERNEL(THREADS) wide(const __grid_constant__ Arguments args) {
  if (args.idle()) return;
  Shared& shared = *static_cast<Shared*>(shared_memory());
  const bool between = WAVEFRONT && blockIdx.z >= LAYERS;
  Slot* slots = channels_of(args, blockIdx.z);
  const int readers = between || SLICES > 1 ? RELAY_THREADS : TEAM_THREADS;
  if (threadIdx.x == 0) shared.partials.init(readers);
  __syncthreads();

  // Where a block both relays and applies the cell, the relay has the last warpgroup. Otherwise it takes the teams'
  // place.
  const u32 warp = warp_index();
  if (warp < PRODUCT_WARPS) {
    resize_registers<LAUNCH_REGISTERS, PRODUCT_REGISTERS>();
    const bool borrowed = between && ONE_STREAM;  // forward, a step's output is published as the next step's h
    const PacketReader packets(args, borrowed ? channels_of(args, blockIdx.z - LAYERS) : slots, borrowed && !BACKWARD);
    multiply(args, packets, shared.product, shared.partials, readers);
  } else if (SLICES > 1 && warp >= (THREADS - RELAY_THREADS) / 32) {
    resize_registers<LAUNCH_REGISTERS, RELAY_REGISTERS>();
    relay(args, threadIdx.x, shared.partials, slots);
  } else {
    resize_registers<LAUNCH_REGISTERS, CELL_REGISTERS>();
    const ThreadCoord coord(warp - PRODUCT_WARPS);
    if (between) {
      if (SLICES == 1 && warp < PRODUCT_WARPS + RELAY_THREADS / 32) relay(args, coord.thread, shared.partials, slots);
    } else if (coord.has_work(args.tiles)) {
      // Nobody waits for a warp without a sequence. Unless its team's barrier holds it in step, it would miss its mail.
      if (SLICES > 1 && !__any_sync(ALL_LANES, coord.column < args.width)) return;
      run_cells(args, args.sweeps[blockIdx.z], coord, shared.teams, WideLink(args, coord, shared));
    }
  }
}
