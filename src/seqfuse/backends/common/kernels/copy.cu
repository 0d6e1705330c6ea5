// `Copy` of contracts/copies.py. A thread moves a run of eight numbers at a time.
//
// Grid: (any, jobs).
#include "jobs.cuh"

constexpr int THREADS = 256;

INLINE bool starts_on(const void* place, int bytes) { return reinterpret_cast<u64>(place) % bytes == 0; }

template <class T>
INLINE void read_run(const T* place, u64 stride, u64 count, float (&run)[8]) {
  if (count >= 8 && stride == 1 && starts_on(place, 16)) {
    const auto stored = *reinterpret_cast<const Vector<T, 8>*>(place);
    UNROLLED(k, 8) run[k] = load(&stored[k]);
  } else if (count >= 8 && stride == 1 && starts_on(place, sizeof(Stored<T>))) {
    UNROLLED(k, 4) {
      const Pair two = widen<T>(reinterpret_cast<const Stored<T>*>(place)[k]);
      run[2 * k] = two[0], run[2 * k + 1] = two[1];
    }
  } else {
    UNROLLED(k, 8)
      if (k < count) run[k] = load(place + k * stride);
  }
}

template <class T>
INLINE void write_run(T* place, u64 count, const float (&run)[8]) {
  if (count >= 8 && starts_on(place, 16)) {
    Vector<Stored<T>, 4> stored;
    UNROLLED(k, 4) stored[k] = narrow<T>({run[2 * k], run[2 * k + 1]});
    *reinterpret_cast<Vector<Stored<T>, 4>*>(place) = stored;
  } else if (count >= 8 && starts_on(place, sizeof(Stored<T>))) {
    UNROLLED(k, 4) store_aligned(place + 2 * k, {run[2 * k], run[2 * k + 1]});
  } else {
    UNROLLED(k, 8)
      if (k < count) store(place + k, run[k]);
  }
}

KERNEL(THREADS) copy(const __grid_constant__ Arguments args) {
  const Job& job = args.jobs[blockIdx.y];
  const View &to = job.to, &source = job.source;
  const u64 runs_in_row = (to.sizes[2] + 7) / 8, runs = to.sizes[0] * to.sizes[1] * runs_in_row;
  for (u64 i = blockIdx.x * THREADS + threadIdx.x; i < runs; i += gridDim.x * THREADS) {
    const u64 row = i / runs_in_row, a = row / to.sizes[1], b = row - a * to.sizes[1], c = (i - row * runs_in_row) * 8;
    float run[8] = {};
    if (a < source.sizes[0] && b < source.sizes[1] && c < source.sizes[2] && (!job.lengths || a < job.lengths[b])) {
      const u64 chosen = job.order ? job.order[b] : b;
      assert(chosen < source.sizes[1] && "seqfuse: a PackedSequence's indices must lie within its batch");
      source.at(source.offset(a, chosen, c),
                [&](const auto* place) { read_run(place, source.strides[2], source.sizes[2] - c, run); });
      if (job.factor)
        UNROLLED(k, 8)
          if (c + k < source.sizes[2]) run[k] *= job.factor[b * source.sizes[2] + c + k];
    }
    if (job.keep)
      UNROLLED(k, 8)
        if (c + k < to.sizes[2]) run[k] *= job.keep[row * to.sizes[2] + c + k] ? job.scale : 0.0f;
    to.at(to.offset(a, b, 0) + c, [&](auto* place) { write_run(place, to.sizes[2] - c, run); });
  }
}
