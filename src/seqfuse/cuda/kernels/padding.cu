// Copies [steps, batch, words], with zeros past each sequence's end. `Word` is defined ahead of this text.

struct Arguments {
  Word* out;
  const Word* source;
  const int* lengths;
  long long batch;
  long long words;  // in a row
  long long total;
};

extern "C" __global__ void zero_padding(const Arguments arguments) {
  const long long index = static_cast<long long>(blockIdx.x) * blockDim.x + threadIdx.x;
  if (index >= arguments.total) return;
  const long long row = index / arguments.words;
  const bool running = row / arguments.batch < arguments.lengths[row % arguments.batch];
  arguments.out[index] = running ? arguments.source[index] : Word{};
}
