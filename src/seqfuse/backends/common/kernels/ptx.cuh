// Every PTX instruction that the kernels use, wrapped once. The tests replace this file to run them on a CPU.
#pragma once
#include "types.cuh"

#define KERNEL(threads) extern "C" __global__ void __launch_bounds__(threads, 1)
#define CLUSTER_OF(blocks) __cluster_dims__(blocks, 1, 1)
#define INLINE __forceinline__

extern __shared__ __align__(1024) unsigned char shared_bytes[];

INLINE void* shared_memory() { return shared_bytes; }
INLINE u32 shared_address(const void* pointer) { return static_cast<u32>(__cvta_generic_to_shared(pointer)); }

// Conversions. The first of two 16-bit numbers is the low half of the word.

INLINE u32 pack_half(Pair x) {
  u32 word;
#if __CUDA_ARCH__ >= 800
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(word) : "f"(x[0]), "f"(x[1]));
#else
  asm("{.reg .f16 a, b; cvt.rn.f16.f32 a, %1; cvt.rn.f16.f32 b, %2; mov.b32 %0, {a, b};}"
      : "=r"(word)
      : "f"(x[0]), "f"(x[1]));
#endif
  return word;
}

INLINE u32 pack_bfloat(Pair x) {
  u32 word = 0;
#if __CUDA_ARCH__ >= 800
  asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(word) : "f"(x[0]), "f"(x[1]));
#else
  UNROLLED(i, 2) {
    const u32 bits = __float_as_uint(x[i]);
    word |= (x[i] != x[i] ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16) << 16 * i;
  }
#endif
  return word;
}

INLINE Pair unpack_half(u32 word) {
  Pair x;
  asm("{.reg .f16 a, b; mov.b32 {a, b}, %2; cvt.f32.f16 %0, a; cvt.f32.f16 %1, b;}"
      : "=f"(x[0]), "=f"(x[1])
      : "r"(word));
  return x;
}

// Arithmetic.

INLINE u32 multiply_halves(u32 a, u32 b) {
  asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

INLINE u32 dot_bytes(u32 a, u32 b, u32 sum) {
  asm("dp4a.u32.u32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
  return sum;
}

INLINE u32 odd_bytes(u32 a, u32 b) { return __byte_perm(a, b, 0x7531); }

INLINE float approximate_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

INLINE float approximate_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

INLINE float approximate_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

INLINE float approximate_quotient(float x, float y) {  // within 2 units of the last place, over the whole range
  asm("div.full.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
  return x;
}

#if __CUDA_ARCH__ >= 800
INLINE float minimum(float x, float y) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
  return x;
}

INLINE float maximum(float x, float y) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
  return x;
}
#else
INLINE float minimum(float x, float y) { return x < y || x != x ? x : y; }
INLINE float maximum(float x, float y) { return x > y || x != x ? x : y; }
#endif

// sums [16, 8] += a [16, 16] x b [16, 8], across a warp.
template <bool BFLOAT>
INLINE void mma(float (&sums)[4], Words a, u32 b0, u32 b1) {
#define MMA(type)                                                  \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type       \
      ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3]) \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
#if __CUDA_ARCH__ >= 800
  if constexpr (BFLOAT) MMA("bf16");
  else MMA("f16");
#else  // Turing's is half as deep, and has no bfloat16.
  UNROLLED(half, 2)
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[2 * half]), "r"(a[2 * half + 1]), "r"(half ? b1 : b0));
#endif
#undef MMA
}

// Products across a warpgroup, whose narrow operand lies in shared memory. Hopper only.

// Tiles of 8 sequences by 8 packets, one after the other. Within a tile, packet p of sequence s is at 8 s + (p ^ s).
// Adding 2 to the result goes on to the next two packets.
INLINE u64 swizzled_operand(const void* first_tile) {
  return (shared_address(first_tile) & 0x3ffff) / 16 | u64{1024 / 16} << 32 | u64{1} << 62;
}

INLINE void show_to_tensor_cores() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
INLINE void begin_warpgroup_mmas() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void await_warpgroup_mmas() {
  asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" ::: "memory");
}

// For each warp, what `mma` does for each of four tiles. Unless it `adds`, it overwrites the sums.
template <bool BFLOAT>
INLINE void warpgroup_mma(float (&sums)[4][4], Words a, u64 operand, bool adds) {
#define SUMS(tile) "+f"(sums[tile][0]), "+f"(sums[tile][1]), "+f"(sums[tile][2]), "+f"(sums[tile][3])
#define MMA(type)                                                                                                      \
  asm volatile("{.reg .pred adds; setp.ne.u32 adds, %21, 0; wgmma.mma_async.sync.aligned.m64n32k16.f32." type "." type \
               " {%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15}, {%16,%17,%18,%19}, %20, adds, 1, 1, 0;}"     \
               : SUMS(0), SUMS(1), SUMS(2), SUMS(3)                                                                    \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(operand), "r"(u32{adds}))
  if constexpr (BFLOAT) MMA("bf16");
  else MMA("f16");
#undef MMA
#undef SUMS
}

// Moves registers between the warpgroups of a block, which all start with the same number. Hopper only.
template <int FROM, int TO>
INLINE void resize_registers() {
  if constexpr (TO > FROM) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(TO));
  if constexpr (TO < FROM) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(TO));
}

// A hardware barrier for some of a block's warps: `threads` counts those that arrive and those that wait.

INLINE void arrive_at(int barrier, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}
INLINE void wait_at(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// A barrier in shared memory. A phase ends when all its arrivals and all its expected bytes have come.
#if __CUDA_ARCH__ >= 800
struct Barrier {
  u64 state;

  INLINE void init(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
  }

  INLINE void arrive() { asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(this)) : "memory"); }

  INLINE void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                 : "memory");
  }

  // Until the last phase of this parity has ended. A fresh barrier counts as having ended an odd one.
  INLINE void wait(u32 parity) {
#if __CUDA_ARCH__ >= 900
#define WAIT "mbarrier.try_wait"
#else
#define WAIT "mbarrier.test_wait"
#endif
    asm volatile("{.reg .pred done; again: " WAIT
                 ".parity.shared.b64 done, [%0], %1; @!done bra again;}" ::"r"(shared_address(this)),
                 "r"(parity)
                 : "memory");
#undef WAIT
  }

  // Whether `wait` would return at once. If so, it orders as much.
  INLINE bool has_ended(u32 parity) {
    u32 ended;
    asm volatile("{.reg .pred done; mbarrier.test_wait.parity.shared.b64 done, [%1], %2; selp.u32 %0, 1, 0, done;}"
                 : "=r"(ended)
                 : "r"(shared_address(this)), "r"(parity)
                 : "memory");
    return ended;
  }
};
#else  // Turing has none in hardware.
struct alignas(8) Barrier {
  u32 arrived;
  volatile u16 arrivals, phase;

  INLINE void init(int count) { arrived = 0, arrivals = count, phase = 0; }
  void arrive_expecting(int bytes);

  INLINE void arrive() {
    __threadfence_block();
    if (atomicInc(&arrived, arrivals - 1) != arrivals - 1) return;
    __threadfence_block();
    phase = !phase;
  }

  INLINE void wait(u32 parity) {
    while (!has_ended(parity)) __nanosleep(0);
  }

  INLINE bool has_ended(u32 parity) {
    if (phase == parity) return false;
    __threadfence_block();
    return true;
  }
};
#endif

// Clusters.

INLINE void sync_cluster() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

INLINE u32 address_in(int block, const void* pointer) {
  u32 address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(pointer)), "r"(block));
  return address;
}

// Writes to the twin of `place` in another block of the cluster, and counts the bytes on its twin of `barrier`.
INLINE void send_to(u32 block, Words* place, Words x, Barrier* barrier) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%1,%2,%3,%4}, [%5];" ::"r"(
                   address_in(block, place)),
               "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3]), "r"(address_in(block, barrier))
               : "memory");
}

INLINE void send_to(u32 block, Vector<u32, 2>* place, Vector<u32, 2> x, Barrier* barrier) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.b32 [%0], {%1,%2}, [%3];" ::"r"(
                   address_in(block, place)),
               "r"(x[0]), "r"(x[1]), "r"(address_in(block, barrier))
               : "memory");
}

INLINE void prefetch_to_l2(const void* place) { asm volatile("prefetch.global.L2 [%0];" ::"l"(place)); }

// Of memory that nobody writes and that is read from end to end: L2 takes in 256 bytes at a time, and L1 keeps nothing.
INLINE Words stream(const Words* place) {
  Words x;
  asm volatile("ld.global.nc.L1::no_allocate.L2::256B.v4.u32 {%0,%1,%2,%3}, [%4];"
               : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
               : "l"(place));
  return x;
}

// Copies from global to shared memory that need no register while they are under way.

#if __CUDA_ARCH__ >= 800
template <class T>
INLINE void copy_async(T* to, const T* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(shared_address(to)), "l"(from), "n"(sizeof(T))
               : "memory");
}

INLINE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int PENDING>
INLINE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}
#else  // On Turing, a thread waits for each copy as it starts it.
template <class T>
INLINE void copy_async(T* to, const T* from) {
  *to = *from;
}
INLINE void commit_copies() {}
template <int PENDING>
INLINE void wait_for_copies() {}
#endif

// Global memory that other blocks are writing. An access orders nothing else, but is atomic as a whole: these vector
// forms assemble to the same instructions as .b64 and .b128 do, and spare the moves that those would need.

template <int N>
INLINE void peek(Vector<u32, N>& x, const Vector<u32, N>* place) {
  if constexpr (N == 2) {
    asm volatile("ld.relaxed.gpu.global.v2.u32 {%0,%1}, [%2];" : "=r"(x[0]), "=r"(x[1]) : "l"(place) : "memory");
  } else {
    asm volatile("ld.relaxed.gpu.global.v4.u32 {%0,%1,%2,%3}, [%4];"
                 : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
                 : "l"(place)
                 : "memory");
  }
}

template <int N>
INLINE void post(Vector<u32, N>* place, Vector<u32, N> x) {
  if constexpr (N == 2) {
    asm volatile("st.relaxed.gpu.global.v2.u32 [%0], {%1,%2};" ::"l"(place), "r"(x[0]), "r"(x[1]) : "memory");
  } else {
    asm volatile("st.relaxed.gpu.global.v4.u32 [%0], {%1,%2,%3,%4};" ::"l"(place), "r"(x[0]), "r"(x[1]), "r"(x[2]),
                 "r"(x[3])
                 : "memory");
  }
}

INLINE void peek(u32& x, const u32* place) {
  asm volatile("ld.relaxed.gpu.global.u32 %0, [%1];" : "=r"(x) : "l"(place) : "memory");
}
INLINE void post(u32* place, u32 x) {
  asm volatile("st.relaxed.gpu.global.u32 [%0], %1;" ::"l"(place), "r"(x) : "memory");
}

INLINE void pause(int cycles) {
  const auto now = [] {
    u32 time;
    asm volatile("mov.u32 %0, %%clock;" : "=r"(time)::"memory");
    return time;
  };
  for (const u32 end = now() + cycles; static_cast<int>(now() - end) < 0;) {
  }
}

// The compiler would rather compute a value late, or over and over, than hold it. This makes it have the value here.

INLINE void settle(float& x) { asm volatile("" : "+f"(x)); }
INLINE void settle(u32& x) { asm volatile("" : "+r"(x)); }
INLINE void settle(u64& x) { asm volatile("" : "+l"(x)); }

// Settle an address that is one of the kernel's arguments first. Otherwise NVRTC 13.0 may never finish compiling.
template <class T>
INLINE T* global_pointer(u64 address) {
  return static_cast<T*>(__cvta_global_to_generic(address));
}
