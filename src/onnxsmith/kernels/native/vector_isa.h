// Makes the table ISA, named ISA_NAME, out of what the including file has defined:
//   LANES, and a tile that fits the registers: TILE_VECTORS by TILE_ROWS or FLOAT_TILE_ROWS
//   add_products   each lane's sum of four quantized values times four weights, added on
//   store_bytes    rounds floats from 0 to 255, and stores them less BYTE_OFFSET
//   load_first     the first lanes from memory, without touching the rest
//   fused          a * b + c
//   lesser, greater   which keep a NaN in their second argument
//   lowest_lane, highest_lane, lane_sum
#pragma once

#include "vector_products.h"
#include "vector_rows.h"

const Isa ISA = {
    ISA_NAME, TILE_COLUMNS, multiply, multiply_floats, quantize, normalize, activate, exponentiate,
};
