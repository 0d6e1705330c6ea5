// The words that row programs are printed in. A team of TEAM threads runs one sequence.
//
// A value of one element is a variable in every thread. A longer one is an array: its elements are dealt out to the
// threads two at a time, and then round again. Slots past its end hold anything, and never reach a result.
#pragma once
#include "chain_sizes.cuh"

// The compiler knows that these point to global memory, and `global_pointer` must not tell it again. NVRTC 13.0 keeps
// changing its mind about the address space of a pointer that is loaded and then converted. It never finishes if the
// kernel also has a loop that carries a pointer or a struct, and inlining can leave one in any kernel.
struct Arguments {
  u64 steps;
  char* channels;
  const char* fragments;
  i64* ran;
  void* tensors[TENSORS];
};

constexpr int TEAM_WARPS = TEAM / 32;

INLINE u32 team() { return THREADS == TEAM ? 0 : threadIdx.x / TEAM; }
INLINE u32 member() { return threadIdx.x % TEAM; }

// A row of the grid has SEATS for sequences, and the last may leave some empty.
constexpr u32 SEATS = ROW_BLOCKS * TEAMS;
INLINE u32 seat() { return blockIdx.x * TEAMS + team(); }
INLINE u32 seated() { return SEATS >= BATCH ? BATCH : min(SEATS, BATCH - blockIdx.y * SEATS); }

INLINE void sync_team() {
  if constexpr (TEAM == 32) __syncwarp();
  else wait_at(1 + team(), TEAM);
}

constexpr int slots(int size) { return 2 * ceil_div(size, 2 * TEAM); }
INLINE u32 dealt(int slot) { return slot / 2 * 2 * TEAM + 2 * member() + slot % 2; }
INLINE bool holds(int size, int slot) { return (slot / 2 + 1) * 2 * TEAM <= size || dealt(slot) < size; }
INLINE u32 element(int size, int slot) { return holds(size, slot) ? dealt(slot) : 0; }

// Loops over a thread's slots j, singly or in pairs. i is the element in slot j, or one that is safe to read.
#define EACH(size)         \
  UNROLLED(j, slots(size)) \
    if (const u32 i = element(size, j); true)
#define PAIRS(size)               \
  UNROLLED(pair, slots(size) / 2) \
    if (const u32 j = 2 * pair, i = element(size, j); true)

#define PRAGMA(words) _Pragma(#words)
#define LOOP(k, count, at_once) PRAGMA(unroll at_once) for (u32 k = 0; k < count; ++k)

template <class T>
INLINE void assign(T& to, const T& from) {
  to = from;
}

template <class T, int N>
INLINE void assign(T (&to)[N], const T (&from)[N]) {
  UNROLLED(j, N) to[j] = from[j];
}

template <int N>
INLINE void settle(float (&x)[N]) {
  UNROLLED(j, N) settle(x[j]);
}

// Memory.

template <class T>
INLINE T* in_block(u32 offset) {
  return reinterpret_cast<T*>(static_cast<char*>(shared_memory()) + offset);
}

template <class T>
INLINE T* in_team(u32 offset) {
  return in_block<T>(STAGED_BYTES + team() * TEAM_BYTES + offset);
}

template <class T>
INLINE T* tensor(const Arguments& args, int index) {
  return static_cast<T*>(args.tensors[index]);
}

// A tensor whose first axis counts steps.
template <class T, u64 SIZE>
struct Steps {
  T* first;
  INLINE T* operator[](u32 t) const { return first + t * SIZE; }
};

// Where a sequence's element lies in a tensor whose sequences take turns, PERIOD elements at a time.
template <u32 PERIOD>
INLINE u32 interleaved(u32 i) {
  return i / PERIOD * (PERIOD * BATCH) + i % PERIOD;
}

template <class T>
constexpr bool NARROW = SAME<T, Half> || SAME<T, BFloat>;

template <class T>
INLINE auto get(const T* place) {
  if constexpr (NARROW<T>) return load(place);
  else return *place;
}

template <class T, class Held>
INLINE void put(T* place, Held x) {
  if constexpr (NARROW<T>) store(place, x);
  else *place = x;
}

template <class T>
INLINE Pair get_pair(const T* place) {
  return widen<T>(*reinterpret_cast<const Stored<T>*>(place));
}

INLINE void set_pair(float* slots, Pair x) { slots[0] = x[0], slots[1] = x[1]; }
INLINE void add_pair(float* slots, Pair x) { slots[0] += x[0], slots[1] += x[1]; }

template <class T>
INLINE void put_pair(T* place, const float* slots) {
  store_aligned(place, Pair{slots[0], slots[1]});
}

template <class T>
INLINE float rounded(float x) {
  return widen<T>(narrow<T>(both(x)))[0];
}

INLINE u32 clamped(i64 index, u32 size) { return static_cast<u64>(index) < size ? index : 0; }

// Reductions. `term` turns entry k into a Partial, and `join` joins two in either order.

template <class T>
struct Sum {
  using Partial = T;
  INLINE static T none() { return 0; }
  INLINE static T term(T x, u32) { return x; }
  INLINE static T join(T a, T b) { return a + b; }
  INLINE static T result(T x) { return x; }
};

template <class T>
struct Max : Sum<T> {
  INLINE static T none() {
    if constexpr (SAME<T, float>) return __uint_as_float(0xff800000);
    else return T(-1) < T(0) ? T(~u64{0} << (8 * sizeof(T) - 1)) : T(0);
  }
  INLINE static T join(T a, T b) {
    if constexpr (SAME<T, float>) return maximum(a, b);
    else return a < b ? b : a;
  }
};

// The high word orders the numbers, with NaN on top. The low word lets the first of equals win.
struct ArgMax {
  using Partial = u64;
  INLINE static u64 none() { return 0; }
  INLINE static u64 term(float x, u32 k) {
    const u32 bits = x == 0.0f ? 0 : __float_as_uint(x);
    return u64{x != x ? ~0u : bits >> 31 ? ~bits : bits | 1u << 31} << 32 | ~k;
  }
  INLINE static u64 join(u64 a, u64 b) { return a < b ? b : a; }
  INLINE static i64 result(u64 key) { return ~static_cast<u32>(key); }
};

template <class T>
INLINE T from_other_lane(T x, int distance) {
  const auto swap = [&](u32 word) { return __shfl_xor_sync(ALL_LANES, word, distance); };
  if constexpr (SAME<T, float>) return __uint_as_float(swap(__float_as_uint(x)));
  else if constexpr (sizeof(T) < 8) return T(swap(x));
  else return T(u64{swap(static_cast<u64>(x) >> 32)} << 32 | swap(x));
}

template <class Op, int LANES>
INLINE typename Op::Partial across_lanes(typename Op::Partial x) {
  UNROLLED(round, 5)
    if (1 << round < LANES) x = Op::join(x, from_other_lane(x, 1 << round));
  return x;
}

// Over a whole value, in two halves with a barrier between them.

template <class Op, int SIZE, class T, int N>
INLINE typename Op::Partial of_warp(const T (&x)[N]) {
  auto partial = holds(SIZE, 0) ? Op::term(x[0], dealt(0)) : Op::none();
  UNROLLED(j, N)
    if (j && holds(SIZE, j)) partial = Op::join(partial, Op::term(x[j], dealt(j)));
  return across_lanes<Op, 32>(partial);
}

template <class T>
INLINE void share(T* partials, T x) {
  if (member() % 32 == 0) partials[member() / 32] = x;
}

template <class Op>
INLINE auto of_team(const typename Op::Partial* shared) {
  auto partials = *reinterpret_cast<const Vector<typename Op::Partial, TEAM_WARPS>*>(shared);
  UNROLLED(round, 3)
    UNROLLED(warp, TEAM_WARPS >> (round + 1))
      partials[warp] = Op::join(partials[warp], partials[warp + (TEAM_WARPS >> (round + 1))]);
  return Op::result(partials[0]);
}

// Over runs of LENGTH elements, which lie in one warp. A run's result goes to each of its slots.
template <class Op, int LENGTH, class Result, class T, int N>
INLINE void of_runs(Result (&results)[N], const T (&x)[N]) {
  const u32 k = 2 * member() % LENGTH;
  typename Op::Partial partials[N / 2];
  UNROLLED(p, N / 2) partials[p] = Op::join(Op::term(x[2 * p], k), Op::term(x[2 * p + 1], k + 1));
  UNROLLED(round, 5)
    UNROLLED(p, N / 2)
      if (2 << round < LENGTH) partials[p] = Op::join(partials[p], from_other_lane(partials[p], 1 << round));
  UNROLLED(j, N) results[j] = Op::result(partials[j / 2]);
}

// results[i] reduces entry(i, k) over k < LENGTH. LANES neighbours share a result, and work on several at once so that
// many loads are under way.
template <class Op, int COUNT, int LENGTH, int LANES, class Result, class Entry>
INLINE void fold(Result* results, Entry entry) {
  constexpr int GROUPS = TEAM / LANES, ROUNDS = ceil_div(COUNT, GROUPS), AT_ONCE = ROUNDS < 4 ? ROUNDS : 4;
#pragma unroll 1
  for (int round = 0; round < ROUNDS; round += AT_ONCE) {
    const u32 first = round * GROUPS + member() / LANES, lane = member() % LANES;
    typename Op::Partial partials[AT_ONCE];
    UNROLLED(n, AT_ONCE) partials[n] = Op::none();
#pragma unroll 16
    for (u32 turn = 0; turn < ceil_div(LENGTH, LANES); ++turn) {
      const u32 k = turn * LANES + lane;
      if (LENGTH % LANES == 0 || k < LENGTH)
        UNROLLED(n, AT_ONCE)
          partials[n] = Op::join(partials[n], Op::term(entry(min(first + n * GROUPS, COUNT - 1u), k), k));
    }
    UNROLLED(step, 5)
      UNROLLED(n, AT_ONCE)
        if (1 << step < LANES) partials[n] = Op::join(partials[n], from_other_lane(partials[n], 1 << step));
    UNROLLED(n, AT_ONCE)
      if (lane == 0 && first + n * GROUPS < COUNT) results[first + n * GROUPS] = Op::result(partials[n]);
  }
}
