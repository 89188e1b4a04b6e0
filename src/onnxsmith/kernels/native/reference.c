// The arithmetic in plain C, which the other instruction sets are tested against.
#include <math.h>

#include "isa.h"

static void multiply(const Product* p) {
  const float* scales = (const float*)(p->panel + p->depth * PANEL);
  const float *bias = scales + PANEL, *sums = bias + PANEL;
  size_t groups = pieces(p->depth, p->group);
  for (size_t row = 0; row < p->rows; row++) {
    for (size_t column = 0; column < PANEL; column++) {
      double total = 0;
      for (size_t group = 0; group < groups; group++) {
        int32_t sum = 0;
        for (size_t k = group * p->group; k < least(p->depth, (group + 1) * p->group); k++) {
          sum += p->left[row * p->left_stride + k] * p->panel[column * p->depth + k];
        }
        Scale scale = p->scales[row * groups + group];
        total += (double)sum * scale.scale + (double)sums[group * PANEL + column] * scale.offset;
      }
      float* out = &p->out[row * p->out_stride + column];
      *out = (float)(total * scales[column] + bias[column]) + (p->accumulates ? *out : 0);
    }
  }
}

static void multiply_floats(const FloatProduct* p) {
  for (size_t row = 0; row < p->rows; row++) {
    for (size_t column = 0; column < p->columns; column++) {
      double total = p->bias ? p->bias[column] : 0;
      for (size_t k = 0; k < p->depth; k++) {
        total += (double)p->left[row * p->left_stride + k] * p->right[k * p->right_stride + column];
      }
      float* out = &p->out[row * p->out_stride + column];
      *out = (float)total + (p->accumulates ? *out : 0);
    }
  }
}

static Scale quantize(const float* values, size_t count, const float* multiplier,
                      const float* shift, uint8_t* out) {
  float low = 0, high = 0;
  bool is_finite = true;
  for (size_t at = 0; at < count; at++) {
    float value = fmaf(values[at], multiplier[at], shift[at]);
    low = fminf(low, value);
    high = fmaxf(high, value);
    is_finite = is_finite && isfinite(value);
  }
  float scale = scale_between(low, high), inverse = 1 / scale, zero = ceilf(-low * inverse);
  for (size_t at = 0; at < count; at++) {
    float value = fmaf(fmaf(values[at], multiplier[at], shift[at]), inverse, zero);
    out[at] = is_finite ? (uint8_t)rintf(value) : 0;
  }
  return is_finite ? (Scale){scale, -zero * scale} : (Scale){NAN, NAN};
}

static void normalize(const Norm* norm, const float* values, float* out) {
  double width = (double)norm->width, mean = 0, variance = 0;
  for (size_t at = 0; at < norm->width && norm->centres; at++) mean += values[at] / width;
  for (size_t at = 0; at < norm->width; at++) variance += pow(values[at] - mean, 2) / width;
  for (size_t at = 0; at < norm->width; at++) {
    double standard = (values[at] - mean) / sqrt(variance + norm->epsilon);
    out[at] = (float)(standard * norm->gain[at] + norm->bias[at]);
  }
}

static double activated(double x, Activation kind, double slope) {
  switch (kind) {
    case GELU:
      return x / 2 * (1 + erf(x / sqrt(2)));
    case GELU_TANH:
      return x / 2 * (1 + tanh(0.7978845608 * (x + 0.044715 * x * x * x)));
    case RELU:
      return x < 0 ? 0 : x;
    default:
      return x / (1 + exp(-slope * x));
  }
}

static void activate(float* values, size_t count, Activation kind, float slope,
                     const float* factors) {
  for (size_t at = 0; at < count; at++) {
    values[at] = (float)activated(values[at], kind, slope) * (factors ? factors[at] : 1);
  }
}

static float exponentiate(float* scores, size_t count, const float* bias) {
  float top = -INFINITY;
  for (size_t at = 0; at < count; at++) {
    scores[at] += bias ? bias[at] : 0;
    top = fmaxf(top, scores[at]);
  }
  double sum = 0;
  for (size_t at = 0; at < count; at++) {
    scores[at] = expf(scores[at] - top);
    sum += scores[at];
  }
  return (float)sum;
}

const Isa reference_isa = {
    "reference", 1, multiply, multiply_floats, quantize, normalize, activate, exponentiate,
};
