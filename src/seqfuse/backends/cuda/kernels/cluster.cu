// The cluster path. A sweep's blocks form one cluster and write packets straight into each other's shared memory, so
// neither global memory nor a cluster-wide barrier lies between two steps.
//
// Grid: (BLOCKS, groups of sequences, directions).
#include "product.cuh"
#include PASS  // forward.cuh or backward.cuh

// Each tile has two inboxes, for even and odd steps. Two are enough: a block sends step s + 2 only when it has every
// block's step s + 1, and a block sends that only after its own product has read step s.
struct Inbox {
  Packet packets[TILE_PACKETS];
  alignas(16) Barrier filled;
};

struct Shared {
  Inbox inboxes[TILES][2];
  ProductMemory product;
  Partials partials;
  Packer packer;
  TeamMemory teams;
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the planner's count of shared memory is too low");

INLINE void expect_packets(Inbox& inbox, u32 width) {
  inbox.filled.arrive_expecting(PACKETS * PARTS * width * sizeof(Packet));
}

struct ClusterSource {
  Shared& shared;
  u32 width;

  INLINE void ask(Turn, Packet (&)[PIECES]) const {}

  INLINE void take(Turn turn, Packet (&packets)[PIECES]) const {
    Inbox& inbox = shared.inboxes[turn.tile][turn.step & 1];
    inbox.filled.wait(turn.step >> 1 & 1);
    UNROLLED(piece, PIECES) packets[piece] = inbox.packets[Lane().place(piece, width)];
  }
};

struct ClusterLink {
  const Arguments& args;
  const ThreadCoord& coord;
  Shared& shared;
  const u32 steps = args.steps();

  // The network between blocks carries few bytes a cycle, so the unused columns of a narrow tile stay at home.
  INLINE void publish(Turn turn, const Pair (&values)[SENT]) {
    Inbox& inbox = shared.inboxes[turn.tile][turn.step & 1];
    const bool wanted = coord.column < args.width && (BACKWARD || turn.step < steps);
    shared.packer.pack<false>(coord, values, [&](u32 place, Packet packet, u32 copy) {
      if constexpr (BLOCKS == 1) {
        if (copy == 0) inbox.packets[place] = packet;
      } else if (wanted) {
        UNROLLED(round, ceil_div(BLOCKS, COPIES)) {
          const u32 distance = round * COPIES + copy;  // no two blocks start with the same receiver
          if (BLOCKS % COPIES == 0 || distance < BLOCKS) {
            send_to((blockIdx.x + 1 + distance) % BLOCKS, inbox.packets + place, packet, &inbox.filled);
          }
        }
      }
    });
    if constexpr (BLOCKS == 1) {
      __syncwarp();
      if (threadIdx.x % 32 == 0) inbox.filled.arrive();
    } else if (turn.step > 0 && coord.index == TEAM_THREADS - 1) {
      expect_packets(shared.inboxes[turn.tile][~turn.step & 1], args.width);  // the product has read it
    }
  }

  INLINE void receive(Turn turn, Pair (&sums)[RECEIVED]) { shared.partials.take(coord, turn.tile, sums); }

  // A cluster runs one layer.
  static constexpr bool fed() { return false; }
  void begin(Turn, Pair (&)[RECEIVED]) {}
  void look_ahead(Turn) {}
  void pass_on(Turn, const Pair (&)[SENT]) {}
};

KERNEL(THREADS) CLUSTER_SHAPE cluster(const __grid_constant__ Arguments args) {
  if (args.idle()) return;
  Shared& shared = *static_cast<Shared*>(shared_memory());
  const Sweep& sweep = args.sweeps[blockIdx.z];
  const u32 width = args.width;
  if (threadIdx.x == 0) shared.partials.init(TEAM_THREADS);
  if (threadIdx.x < 2 * TILES) {
    Inbox& inbox = shared.inboxes[threadIdx.x / 2][threadIdx.x % 2];
    inbox.filled.init(BLOCKS > 1 ? 1 : TEAM_THREADS / 32);
    if constexpr (BLOCKS > 1) expect_packets(inbox, width);
  }
  if constexpr (BLOCKS > 1) sync_cluster();
  else __syncthreads();

  const u32 warp = warp_index();
  if (warp < PRODUCT_WARPS) {
    resize_registers<LAUNCH_REGISTERS, PRODUCT_REGISTERS>();
    multiply(args, ClusterSource{shared, width}, shared.product, shared.partials, TEAM_THREADS);
    if constexpr (BLOCKS > 1) sync_cluster();  // no block leaves while packets are under way
  } else {
    resize_registers<LAUNCH_REGISTERS, CELL_REGISTERS>();
    const ThreadCoord coord(warp - PRODUCT_WARPS);
    if (coord.has_work(args.tiles)) run_cells(args, sweep, coord, shared.teams, ClusterLink{args, coord, shared});
    if constexpr (BLOCKS > 1) sync_cluster();
  }
}
