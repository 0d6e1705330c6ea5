// Several products that are too small to be worth a call of cuBLAS each. Nothing is rounded before it is summed.
//
// A block makes a square of one product. Its warps share out the depth, in stretches of 32, and add up at the end.
//
// Grid: (squares, products).
#include "views.cuh"

constexpr int THREADS = 256, WARPS = THREADS / 32, SIDE = 16, STRETCH = 32;

// `out[0, m, n]` is the sum of `a[term, m, k] * b[term, n, k]`.
struct Product {
  View out, a, b;
};

struct Arguments {
  Product products[8];
};

using Panel = float[STRETCH][SIDE + 4];  // four neighbours are one aligned read

struct Shared {
  alignas(16) Panel a[WARPS], b[WARPS];
};

// By a warp, whose lanes run along whichever axis is dense.
INLINE void fetch(Panel& panel, const View& view, u32 term, u64 first_line, u64 first_k) {
  const u32 lane = threadIdx.x % 32;
  const bool along_depth = view.strides[2] == 1;
  view.at(view.offset(term, first_line, first_k), [&](const auto* corner) {
    const auto* own = corner + (along_depth ? view.offset(0, 0, lane) : view.offset(0, lane % SIDE, lane / SIDE));
    const u64 stride = along_depth ? view.strides[1] : 2 * view.strides[2];
    float numbers[SIDE];
    UNROLLED(i, SIDE) {
      const u32 line = along_depth ? i : lane % SIDE, k = along_depth ? lane : 2 * i + lane / SIDE;
      const bool inside = first_line + line < view.sizes[1] && first_k + k < view.sizes[2];
      numbers[i] = inside ? load(own + i * stride) : 0.0f;
    }
    UNROLLED(i, SIDE) (along_depth ? panel[lane][i] : panel[2 * i + lane / SIDE][lane % SIDE]) = numbers[i];
  });
}

KERNEL(THREADS) small_products(const __grid_constant__ Arguments args) {
  Shared& shared = *static_cast<Shared*>(shared_memory());
  const Product& product = args.products[blockIdx.y];
  const View& out = product.out;
  const u32 across = (out.sizes[2] + SIDE - 1) / SIDE, top = blockIdx.x / across * SIDE,
            left = blockIdx.x % across * SIDE;
  if (top >= out.sizes[1]) return;

  const u32 warp = threadIdx.x / 32, row = threadIdx.x % 32 / 4 * 2, column = threadIdx.x % 4 * 4;
  const u32 stretches = (product.a.sizes[2] + STRETCH - 1) / STRETCH;
  Panel &a = shared.a[warp], &b = shared.b[warp];
  float sums[2][4] = {};
  for (u32 i = warp; i < product.a.sizes[0] * stretches; i += WARPS) {
    fetch(a, product.a, i / stretches, top, i % stretches * STRETCH);
    fetch(b, product.b, i / stretches, left, i % stretches * STRETCH);
    __syncwarp();
    UNROLLED(k, STRETCH) {
      const auto two = *reinterpret_cast<const Vector<float, 2>*>(&a[k][row]);
      const auto four = *reinterpret_cast<const Vector<float, 4>*>(&b[k][column]);
      UNROLLED(m, 2)
        UNROLLED(n, 4) sums[m][n] += two[m] * four[n];
    }
    __syncwarp();
  }
  UNROLLED(m, 2)
    UNROLLED(n, 4) a[row + m][column + n] = sums[m][n];
  __syncthreads();

  const u32 m = threadIdx.x / SIDE, n = threadIdx.x % SIDE;
  float total = 0.0f;
  UNROLLED(w, WARPS) total += shared.a[w][m][n];
  if (top + m < out.sizes[1] && left + n < out.sizes[2])
    out.at(out.offset(0, top + m, left + n), [&](auto* place) { store(place, total); });
}
