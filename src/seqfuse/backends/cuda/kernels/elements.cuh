// How the lanes of a scan reach its tensors, and the functions that their steps call. ir/lanes.py explains lanes.
#pragma once
#include "config.cuh"  // generated: the size and the role of each coordinate
#include "numbers.cuh"

template <class T>
constexpr bool IS_NARROW = SAME<T, Half> || SAME<T, BFloat>;

// What a thread computes with, for a tensor of T.
template <class T>
using Held = typename Choose<IS_NARROW<T>, float, T>::Type;

template <class T>
INLINE Held<T> held(T x) {
  if constexpr (IS_NARROW<T>) return load(&x);
  else return x;
}

template <class T>
INLINE T stored(Held<T> x) {
  T number;
  if constexpr (IS_NARROW<T>) store(&number, x);
  else number = x;
  return number;
}

struct Tensors {
  void* addresses[TENSORS];  // of the initial carries, inputs, constants, final carries and outputs
  i64 strides[FREE_STRIDES];  // those that may depend on the number of steps
};

struct Coordinates {
  u32 along[at_least_one(COORDINATES)];

  INLINE Coordinates(u32 head, u32 sequence, u32 unit) {
    u32 rest[] = {head, sequence, unit};
    UNROLLED(i, COORDINATES) {
      const int k = COORDINATES - 1 - i, role = coordinate_role(k);
      along[k] = k && coordinate_role(k - 1) == role ? rest[role] % coordinate_size(k) : rest[role];
      rest[role] /= coordinate_size(k);
    }
  }
};

// Each lane's element of a tensor. OFFSET and STRIDES count a step's elements in row-major order, and the generated
// `Tensor::at` finds one in memory. If PAIRED, those of lanes 2n and 2n + 1 can move as one.
template <class T, class Tensor, bool PAIRED, u32 OFFSET, u32... STRIDES>
struct Element {
  using Type = T;
  static constexpr bool IS_PAIRED = PAIRED;

  INLINE static T* start(const Tensors& tensors, i64 time) { return Tensor::at(tensors, 0, time); }

  INLINE static T* at(const Tensors& tensors, const Coordinates& lane, i64 time = 0) {
    u32 k = 0, index = 0;
    ((index += lane.along[k++] * STRIDES), ...);
    return Tensor::at(tensors, i64{index} + OFFSET, time);
  }

  // Of the lanes that share an element, the first writes it.
  INLINE static bool belongs_to(const Coordinates& lane) {
    u32 k = 0, others = 0;
    ((others |= STRIDES ? 0 : lane.along[k], ++k), ...);
    return others == 0;
  }
};

// A record is a generated struct whose `each(visit)` calls `visit(element, member)` for each number that it moves.

template <class Record>
INLINE Record read_record(const Tensors& tensors, const Coordinates& lane, i64 time = 0) {
  Record record;
  Record::each([&](auto element, auto member) { record.*member = *element.at(tensors, lane, time); });
  return record;
}

template <class Record>
INLINE void write_record(const Record& record, const Tensors& tensors, const Coordinates& lane, i64 time = 0) {
  Record::each([&](auto element, auto member) {
    if (element.belongs_to(lane)) *element.at(tensors, lane, time) = record.*member;
  });
}

template <class Record>
INLINE void prefetch_record(const Tensors& tensors, const Coordinates& lane, i64 time) {
  Record::each([&](auto element, auto) { prefetch_to_l2(element.at(tensors, lane, time)); });
}

// A step may amplify any error, so these are as exact as torch's. Unlike the library's they have no branch, which
// would keep a thread's lanes, or its steps, from overlapping. The first two pass NaN on.

template <class T>
INLINE T smaller(T x, T y) {
  return x != x || x < y ? x : y;
}

template <class T>
INLINE T larger(T x, T y) {
  return x != x || x > y ? x : y;
}

INLINE float logistic(float x) { return approximate_reciprocal(1.0f + expf(-x)); }

INLINE float corrected(float rough, float better) {
  return fabsf(better) < __uint_as_float(0x7f800000) ? better : rough;
}

// Exact wherever float32 holds the result.
INLINE float quotient(float x, float y) {
  const float rough = approximate_quotient(x, y);
  return corrected(rough, fmaf(fmaf(-y, rough, x), approximate_reciprocal(y), rough));
}

// With the sign of y, as in Python.
INLINE float modulo(float x, float y) {
  const float rest = fmodf(x, y);
  return rest != 0.0f && (rest < 0.0f) != (y < 0.0f) ? rest + y : rest;
}

INLINE float log_of_one_plus(float x) {
  const float sum = 1.0f + x, rough = logf(sum);
  return corrected(rough, fmaf(x - (sum - 1.0f), approximate_reciprocal(sum), rough));
}
