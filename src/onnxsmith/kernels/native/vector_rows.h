// The work on single rows, written once for every vector unit. See vector_isa.h for what it needs.
#pragma once

INLINE Floats load_or(const float* values, size_t count, float filling) {
  return count >= LANES ? load(values) : load_first(values, count, spread(filling));
}

INLINE Floats smoothed(const float* values, size_t count, const float* multiplier,
                       const float* shift, size_t at) {
  return fused(load_or(values + at, count - at, 0), load(multiplier + at), load(shift + at));
}

static Scale quantize(const float* values, size_t count, const float* multiplier,
                      const float* shift, uint8_t* out) {
  Floats lows = {0}, highs = {0}, sums = {0};
  for (size_t at = 0; at < count; at += LANES) {
    Floats value = smoothed(values, count, multiplier, shift, at);
    lows = lesser(lows, value);
    highs = greater(highs, value);
    sums += value;
  }
  float low = lowest_lane(lows), scale = scale_between(low, highest_lane(highs));
  float inverse = 1 / scale, zero = ceilf(-low * inverse);
  for (size_t at = 0; at < count; at += LANES) {
    Floats value = smoothed(values, count, multiplier, shift, at);
    store_bytes(out + at, fused(value, spread(inverse), spread(zero)));
  }
  scale += 0 * lane_sum(sums);  // a minimum and a maximum can lose a NaN
  return (Scale){scale, (BYTE_OFFSET - zero) * scale};
}

static void normalize(const Norm* norm, const float* values, float* out) {
  const size_t count = norm->width;
  const float *gain = norm->gain, *bias = norm->bias;
  Floats sums = {0}, squares = {0};
  for (size_t at = 0; at < count && norm->centres; at += LANES) {
    sums += load_or(values + at, count - at, 0);
  }
  float mean = lane_sum(sums) / (float)count;
  for (size_t at = 0; at < count; at += LANES) {
    Floats centred = load_or(values + at, count - at, mean) - mean;
    squares = fused(centred, centred, squares);
  }
  float inverse = 1 / sqrtf(lane_sum(squares) / (float)count + norm->epsilon);
  for (size_t at = 0; at < count; at += LANES) {
    Floats standard = (load_or(values + at, count - at, mean) - mean) * inverse;
    store(out + at, fused(standard, load(gain + at), load(bias + at)));
  }
}

// For x up to 88, within 3e-7 of the result. Zero below -60, since subnormal numbers are slow.
INLINE Floats exponential(Floats x) {
  const float log2_e = 1.44269504F, rounder = 12582912.0F + 127;  // 1.5 * 2^23, and the bias
  const float terms[] = {0.00133953F, 0.00967082F, 0.05550341F, 0.24022211F, 0.6931472F, 1};
  Floats rounded = fused(x, spread(log2_e), spread(rounder));
  Floats fraction = fused(x, spread(log2_e), rounder - rounded), power = spread(terms[0]);
  EACH (at, 5) power = fused(power, fraction, spread(terms[at + 1]));
  return (Floats)((Ints)(power * (Floats)((Bits)rounded << 23)) & ~(x < -60));
}

// The normal distribution function as a minimax polynomial. GELU comes within 1e-4.
INLINE Floats gelu(Floats x) {
  const float reach = 4.2F;
  const float terms[] = {-9.01757669e-10F, 7.94137662e-08F, -3.037944e-06F, 6.68909124e-05F,
                         -0.000950659451F, 0.0092982389F,   -0.0655282214F, 0.398465872F};
  x = greater(spread(-reach), x);
  Floats near = lesser(spread(reach), x), square = near * near, sum = spread(terms[0]);
  EACH (at, 7) sum = fused(sum, square, spread(terms[at + 1]));
  return x * fused(sum, near, spread(0.5F));
}

INLINE Floats activated(Floats x, const Activation kind, float slope) {
  if (kind == GELU) return gelu(x);
  if (kind == RELU) return greater((Floats){0}, x);
  Floats slopes = spread(-slope);
  if (kind == GELU_TANH) slopes = fused(x * x, spread(-0.0713548163F), spread(-1.59576912F));
  return x / (1 + exponential(lesser(spread(60), slopes * x)));
}

INLINE void activate_as(const Activation kind, float* values, size_t count, float slope,
                        const float* factors) {
  for (size_t at = 0; at < count; at += LANES) {
    Floats value = activated(load(values + at), kind, slope);
    store(values + at, factors ? value * load(factors + at) : value);
  }
}

static void activate(float* values, size_t count, Activation kind, float slope,
                     const float* factors) {
  if (kind == GELU) activate_as(GELU, values, count, slope, factors);
  if (kind == GELU_TANH) activate_as(GELU_TANH, values, count, slope, factors);
  if (kind == RELU) activate_as(RELU, values, count, slope, factors);
  if (kind == SILU) activate_as(SILU, values, count, slope, factors);
}

static float exponentiate(float* scores, size_t count, const float* bias) {
  Floats tops = spread(-INFINITY), sums = {0};
  for (size_t at = 0; at < count; at += LANES) {
    Floats score = load_or(scores + at, count - at, -INFINITY);
    if (bias) score += load_or(bias + at, count - at, 0);
    store(scores + at, score);
    tops = greater(tops, score);
  }
  float top = highest_lane(tops);
  for (size_t at = 0; at < count; at += LANES) {
    Floats weight = exponential(load(scores + at) - top);
    store(scores + at, weight);
    sums += weight;
  }
  return lane_sum(sums);
}
