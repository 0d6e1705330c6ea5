// What takes the place of arguments.cuh when cluster.cu or wide.cu runs a scan. scan/on_chip.py has the same records.
#pragma once
#include "elements.cuh"
#include "weights.cuh"

// Each head is a sweep, and finds its own elements in the tensors of all.
struct Sweep : Tensors {
  INLINE const Sweep& operator[](u32) const { return *this; }
};

struct Sequences {
  alignas(8) u32 steps;
};

struct Arguments {
  Sequences sequences;
  alignas(8) u32 width;
  alignas(8) u32 tiles;
  void* channels;
  const Fragments* weights;  // [heads, BLOCKS]
  Sweep sweeps;

  INLINE u32 steps() const { return sequences.steps; }
  INLINE bool idle() const { return false; }
};
