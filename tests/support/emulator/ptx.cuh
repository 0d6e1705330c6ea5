// Takes the place of kernels/ptx.cuh, and of CUDA's built-in functions, on a CPU.
#pragma once
#include "threads.h"

#define KERNEL(threads) static void
#define CLUSTER_OF(blocks)
#define INLINE inline
#define __grid_constant__

using std::max;
using std::min;

template <class To, class From>
To bits_as(From x) {
  To y;
  static_assert(sizeof x == sizeof y);
  std::memcpy(&y, &x, sizeof y);
  return y;
}

inline float __uint_as_float(u32 x) { return bits_as<float>(x); }
inline u32 __float_as_uint(float x) { return bits_as<u32>(x); }

inline void __syncwarp() { exchange({}); }
inline void __syncthreads() { meet(self->block->barriers[0], block_threads), ++events; }

template <class T>
T __shfl_sync(u32, T x, int lane, int width = 32) {
  return bits_as<T>(exchange({bits_as<u32>(x)})[threadIdx.x % 32 / width * width + lane][0]);
}

template <class T>
T __shfl_xor_sync(u32 mask, T x, int bits) {
  return __shfl_sync(mask, x, threadIdx.x % 32 ^ bits);
}

inline double __shfl_xor_sync(u32 mask, double x, int bits) {
  auto halves = bits_as<std::array<u32, 2>>(x);
  for (u32& half : halves) half = __shfl_xor_sync(mask, half, bits);
  return bits_as<double>(halves);
}

inline u32 __reduce_max_sync(u32, u32 x) {
  const auto* lanes = exchange({x});
  for (int lane = 0; lane < 32; ++lane) x = max(x, lanes[lane][0]);
  return x;
}

inline bool __any_sync(u32 mask, bool x) { return __reduce_max_sync(mask, x); }

inline void* shared_memory() { return self->block->shared.data(); }

inline u32 pack_half(Pair x) { return bits_as<u16>(_Float16(x[0])) | u32(bits_as<u16>(_Float16(x[1]))) << 16; }
inline Pair unpack_half(u32 x) { return {float(bits_as<_Float16>(u16(x))), float(bits_as<_Float16>(u16(x >> 16)))}; }

inline u32 to_bfloat(float x) {
  const u32 bits = bits_as<u32>(x);
  return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
inline u32 pack_bfloat(Pair x) { return to_bfloat(x[0]) | to_bfloat(x[1]) << 16; }

inline u32 multiply_halves(u32 a, u32 b) {
  const Pair x = unpack_half(a), y = unpack_half(b);
  return pack_half({x[0] * y[0], x[1] * y[1]});
}

inline u32 dot_bytes(u32 a, u32 b, u32 sum) {
  for (int shift = 0; shift < 32; shift += 8) sum += (a >> shift & 255) * (b >> shift & 255);
  return sum;
}

inline u32 odd_bytes(u32 a, u32 b) { return (a >> 8 & 255) | a >> 24 << 8 | (b >> 8 & 255) << 16 | b >> 24 << 24; }

inline float approximate_tanh(float x) { return std::tanh(x); }
inline float approximate_exp2(float x) { return std::exp2(x); }
inline float approximate_reciprocal(float x) { return 1 / x; }
inline float approximate_quotient(float x, float y) { return x / y; }
inline float minimum(float x, float y) { return x != x || x < y ? x : y; }
inline float maximum(float x, float y) { return x != x || x > y ? x : y; }

template <bool BFLOAT>
void mma(float (&sums)[4], Words a, u32 b0, u32 b1) {
  const auto* lanes = exchange({a[0], a[1], a[2], a[3], b0, b1});
  const auto unpack = [](u32 x) {
    return BFLOAT ? Pair{bits_as<float>(x << 16), bits_as<float>(x >> 16 << 16)} : unpack_half(x);
  };
  for (int i = 0; i < 4; ++i) {
    const int row = threadIdx.x % 32 / 4, column = threadIdx.x % 4 * 2 + i % 2;
    for (int k = 0; k < 8; ++k) {
      const Pair x = unpack(lanes[row * 4 + k % 4][k / 4 * 2 + i / 2]),
                 y = unpack(lanes[column * 4 + k % 4][4 + k / 4]);
      sums[i] += x[0] * y[0] + x[1] * y[1];
    }
  }
}

inline u64 swizzled_operand(const void* first_tile) {
  const u64 offset = static_cast<const char*>(first_tile) - static_cast<char*>(shared_memory());
  if (offset % 1024) std::fputs("a misaligned operand\n", stderr), std::abort();
  return offset / 16;
}

inline void pause(int) {}
inline void show_to_tensor_cores() {}
inline void begin_warpgroup_mmas() {}
inline void await_warpgroup_mmas() {}

template <bool BFLOAT>
void warpgroup_mma(float (&sums)[4][4], Words a, u64 operand, bool adds) {
  if (!adds) std::memset(sums, 0, sizeof sums);
  const u32 column = threadIdx.x % 32 / 4;
  for (int tile = 0; tile < 4; ++tile) {
    const auto word = [&](u64 packet) {
      return static_cast<Words*>(shared_memory())[(packet ^ column) + 64 * tile + 8 * column][threadIdx.x % 4];
    };
    mma<BFLOAT>(sums[tile], a, word(operand), word(operand + 1));
  }
}

template <int FROM, int TO>
void resize_registers() {}

inline void arrive_at(int barrier, int threads) { arrive(self->block->barriers[barrier], threads), ++events; }
inline void wait_at(int barrier, int threads) { meet(self->block->barriers[barrier], threads); }

struct alignas(8) Barrier {
  int bytes;
  u8 arrivals, pending, phase;

  void init(int count) { *this = {0, u8(count), u8(count), 0}; }
  void arrive() { arrive_expecting(0); }
  void arrive_expecting(int expected) { --pending, count_bytes(expected); }
  bool has_ended(u32 parity) const { return phase != parity; }
  void wait(u32 parity) {
    wait_until([this, parity] { return has_ended(parity); });
  }

  void count_bytes(int more) {
    bytes += more, ++events;
    if (!bytes && !pending) pending = arrivals, phase ^= 1;
  }
};

inline void sync_cluster() { meet(self->block->cluster->cluster_barrier, gridDim.x * block_threads); }

template <class T>
T* twin(int block, T* place) {
  const auto offset = reinterpret_cast<char*>(place) - static_cast<char*>(shared_memory());
  return reinterpret_cast<T*>(reinterpret_cast<char*>(self->block->cluster[block].shared.data()) + offset);
}

template <int N>
void send_to(u32 block, Vector<u32, N>* place, Vector<u32, N> x, Barrier* barrier) {
  *twin(block, place) = x;
  twin(block, barrier)->count_bytes(-4 * N);
}

inline void prefetch_to_l2(const void*) {}
inline Words stream(const Words* place) { return *place; }

// A copy lands as late as it may.
template <class T>
void copy_async(T* to, const T* from) {
  if (reinterpret_cast<u64>(from) % sizeof(T)) std::fputs("a misaligned asynchronous copy\n", stderr), std::abort();
  self->copies.back().push_back({to, from, sizeof(T)});
}

inline void commit_copies() { self->copies.emplace_back(); }

template <int PENDING>
void wait_for_copies() {
  for (; self->copies.size() > PENDING + 1; self->copies.pop_front()) {
    for (const Copy& copy : self->copies.front()) std::memcpy(copy.to, copy.from, copy.bytes);
  }
}

template <class T>
void peek(T& x, const T* place) {
  x = *place;
}

template <class T>
void post(T* place, T x) {
  *place = x, ++events;
}

template <class T>
void settle(T&) {}

template <class T>
T* global_pointer(u64 address) {
  return reinterpret_cast<T*>(address);
}
