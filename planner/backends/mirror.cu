// Copies the lower triangle of square matrices to the upper one, a tile at a time through shared memory.
//
// The text before this file defines the numbers SIDE, THREADS, HERMITIAN and WORDS, and the unsigned type WORD.
// An element is one WORD, or two if it is complex.

typedef long long int64;
struct __align__(WORDS * sizeof(WORD)) Element { WORD parts[WORDS]; };

constexpr WORD SIGN = 1ull << (8 * sizeof(WORD) - 1);

struct Parameters {
  Element* first;
  int64 batch_stride, row_stride, column_stride, batches, side;
};

extern "C" __global__ void __launch_bounds__(THREADS) mirror(Parameters p) {
  __shared__ Element tile[SIDE][SIDE + 1];
  const int64 across = (p.side + SIDE - 1) / SIDE, tiles = across * (across + 1) / 2;
  const int along = threadIdx.x % SIDE, first_line = threadIdx.x / SIDE;
  for (int64 index = blockIdx.x; index < p.batches * tiles; index += gridDim.x) {
    Element* matrix = p.first + index / tiles * p.batch_stride;
    const int64 number = index % tiles;
    int64 down = int64((sqrtf(8.f * number + 1) - 1) / 2);
    while (down * (down + 1) / 2 > number) down--;
    while ((down + 1) * (down + 2) / 2 <= number) down++;
    const int64 top = down * SIDE, left = (number - down * (down + 1) / 2) * SIDE;

#pragma unroll
    for (int step = 0; step < SIDE; step += THREADS / SIDE) {
      const int64 row = top + first_line + step, column = left + along;
      if (row < p.side && column <= row)
        tile[first_line + step][along] = matrix[row * p.row_stride + column * p.column_stride];
    }
    __syncthreads();
#pragma unroll
    for (int step = 0; step < SIDE; step += THREADS / SIDE) {
      const int64 row = left + first_line + step, column = top + along;
      if (column >= p.side || row >= column + HERMITIAN) continue;
      Element x = tile[along][first_line + step];
      if (HERMITIAN) x.parts[WORDS - 1] = row == column ? 0 : x.parts[WORDS - 1] ^ SIGN;
      matrix[row * p.row_stride + column * p.column_stride] = x;
    }
    __syncthreads();
  }
}
