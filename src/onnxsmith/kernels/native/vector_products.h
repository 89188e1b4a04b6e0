// The matrix products, written once for every vector unit. See vector_isa.h for what they need.
#pragma once

enum { TILE_COLUMNS = TILE_VECTORS * LANES, PREFETCHED_LINES = LANES == MOST_LANES ? 2 : 1 };

// The loops over a tile must unroll, or its sums would not stay in registers.
#define UNROLLED _Pragma("GCC unroll 8")
#define EACH(index, count) UNROLLED for (size_t index = 0; (index) < (count); (index)++)

// Calls the function with a constant first argument of at most 6, so that it is compiled for each.
#define WITH_CONSTANT(count, limit, function, ...) \
  switch (count) {                                 \
    case 1:                                        \
      function(1, __VA_ARGS__);                    \
      break;                                       \
    case 2:                                        \
      function(least(2, limit), __VA_ARGS__);      \
      break;                                       \
    case 3:                                        \
      function(least(3, limit), __VA_ARGS__);      \
      break;                                       \
    case 4:                                        \
      function(least(4, limit), __VA_ARGS__);      \
      break;                                       \
    case 5:                                        \
      function(least(5, limit), __VA_ARGS__);      \
      break;                                       \
    default:                                       \
      function(limit, __VA_ARGS__);                \
  }

// An integer, since it may run past the weights.
typedef struct {
  uintptr_t address, step;
} Prefetch;

INLINE void prefetch_on(Prefetch* ahead) {
  EACH (line, PREFETCHED_LINES)
    __builtin_prefetch((const void*)(ahead->address + line * CACHE_LINE), 0, 2);
  ahead->address += ahead->step;
}

INLINE void multiply_tile(const size_t rows, const Product* p, size_t first_row, size_t column,
                          Prefetch* prefetch) {
  const size_t depth = p->depth, stride = p->left_stride, groups = pieces(depth, p->group);
  const int8_t* weights = p->panel + column * depth;
  const float* scales = (const float*)(p->panel + depth * PANEL) + column;
  const float *bias = scales + PANEL, *weight_sums = bias + PANEL;
  const uint8_t* left = p->left + first_row * stride;
  Prefetch ahead = *prefetch;
  EACH (i, rows)
    claim(p->out + (first_row + i) * p->out_stride + column, TILE_COLUMNS * sizeof(float));
  Floats totals[TILE_ROWS][TILE_VECTORS];
  for (size_t group = 0; group < groups; group++, weight_sums += PANEL) {
    Ints sums[TILE_ROWS][TILE_VECTORS];
    EACH (i, rows)
      EACH (j, TILE_VECTORS) sums[i][j] = (Ints){0};
    const uint8_t* end = left + least(p->group, depth - group * p->group);
    do {
      prefetch_on(&ahead);
      Ints right[TILE_VECTORS];
      EACH (j, TILE_VECTORS) right[j] = load_ints(weights + j * LANES * QUAD);
      EACH (i, rows) {
        Ints quad = spread_quad(left + i * stride);
        EACH (j, TILE_VECTORS) sums[i][j] = add_products(sums[i][j], quad, right[j]);
      }
      weights += (size_t)TILE_COLUMNS * QUAD;
      left += QUAD;
    } while (left < end);
    const bool is_last = group + 1 == groups, accumulates = p->accumulates;
    const Scale* row_scales = p->scales + first_row * groups + group;
    const size_t out_stride = p->out_stride;
    float* out = p->out + first_row * out_stride + column;
    EACH (i, rows) {
      Scale scale = row_scales[i * groups];
      EACH (j, TILE_VECTORS) {
        Floats total = group ? totals[i][j] : (Floats){0};
        total = fused(load(weight_sums + j * LANES), spread(scale.offset), total);
        total = fused(__builtin_convertvector(sums[i][j], Floats), spread(scale.scale), total);
        if (is_last) {
          float* at = out + i * out_stride + j * LANES;
          total = fused(total, load(scales + j * LANES), load(bias + j * LANES));
          store(at, accumulates ? total + load(at) : total);
        } else {
          totals[i][j] = total;
        }
      }
    }
  }
  *prefetch = ahead;
}

// The first tile reads the weights from memory. While the others read them again from the cache,
// the next panel arrives, evenly, so that memory is busy all the time.
static void multiply(const Product* p) {
  size_t tiles = pieces(p->rows, TILE_ROWS);
  size_t steps = most(1, (tiles - 1) * (PANEL / TILE_COLUMNS) * (p->depth / QUAD));
  size_t step = least(pieces(p->next_bytes, steps), (size_t)PREFETCHED_LINES * CACHE_LINE);
  Prefetch ahead = {(uintptr_t)p->next_panel, 0};
  for (size_t column = 0; column < PANEL; column += TILE_COLUMNS) {
    for (size_t tile = 0, row = 0; tile < tiles; tile++) {
      size_t rows = pieces(p->rows - row, tiles - tile);
      ahead.step = tile ? step : 0;
      WITH_CONSTANT(rows, TILE_ROWS, multiply_tile, p, row, column, &ahead)
      row += rows;
    }
  }
}

INLINE void multiply_float_tile(const size_t rows, const size_t vectors, const FloatProduct* p,
                                size_t first_row, size_t column) {
  const size_t left_stride = p->left_stride, right_stride = p->right_stride;
  const float *left = p->left + first_row * left_stride, *right = p->right + column;
  Floats sums[FLOAT_TILE_ROWS][TILE_VECTORS];
  EACH (j, vectors) {
    Floats bias = p->bias ? load(p->bias + column + j * LANES) : (Floats){0};
    EACH (i, rows) sums[i][j] = bias;
  }
  for (size_t k = 0; k < p->depth; k++) {
    Floats factors[TILE_VECTORS];
    EACH (j, vectors) factors[j] = load(right + k * right_stride + j * LANES);
    EACH (i, rows) {
      Floats value = spread(left[i * left_stride + k]);
      EACH (j, vectors) sums[i][j] = fused(value, factors[j], sums[i][j]);
    }
  }
  const size_t out_stride = p->out_stride;
  const bool accumulates = p->accumulates;
  float* out = p->out + first_row * out_stride + column;
  EACH (i, rows)
    EACH (j, vectors) {
      float* at = out + i * out_stride + j * LANES;
      store(at, accumulates ? sums[i][j] + load(at) : sums[i][j]);
    }
}

INLINE void multiply_float_columns(const size_t vectors, const FloatProduct* p, size_t column) {
  size_t tiles = pieces(p->rows, FLOAT_TILE_ROWS);
  for (size_t tile = 0, row = 0; tile < tiles; tile++) {
    size_t rows = pieces(p->rows - row, tiles - tile);
    WITH_CONSTANT(rows, FLOAT_TILE_ROWS, multiply_float_tile, vectors, p, row, column)
    row += rows;
  }
}

static void multiply_floats(const FloatProduct* p) {
  for (size_t column = 0; column < p->columns; column += TILE_COLUMNS) {
    WITH_CONSTANT((p->columns - column) / LANES, TILE_VECTORS, multiply_float_columns, p, column)
  }
}
