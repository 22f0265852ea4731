// Index arithmetic for generated code. Positions are never negative, and unsigned division is the cheaper kind.
#pragma once
#include "types.cuh"

DEVICE int quotient(int position, i64 extent) { return u32(position) / u32(extent); }
DEVICE i64 quotient(i64 position, i64 extent) { return u64(position) / u64(extent); }
DEVICE int modulo(int position, i64 extent) { return u32(position) % u32(extent); }
DEVICE i64 modulo(i64 position, i64 extent) { return u64(position) % u64(extent); }

// How many tiles cover an extent.
DEVICE int tiles_in(int extent, int tile) { return quotient(extent + tile - 1, tile); }

// Takes the fastest-changing digit off a block's number.
DEVICE int take_digit(int& number, int base) {
    const int digit = modulo(number, base);
    number = quotient(number, base);
    return digit;
}

// 0 <= coordinate < limit.
DEVICE bool within(int coordinate, i64 limit) { return u32(coordinate) < limit; }
DEVICE bool within(i64 coordinate, i64 limit) { return coordinate >= 0 && coordinate < limit; }

// The host zeroes this, and reads it after each run.
struct Fault {
    i64 position;
    u64 extent_plus_one;
};

// A run-time position as one in 0..extent, counting a negative one from the end. If it is out of range, this
// reports it and gives -1. Any of several offenders may be the one reported.
DEVICE i64 look_up(i64 position, i64 extent, Fault* fault) {
    if (position >= -extent && position < extent) return position < 0 ? position + extent : position;
    if (atomicCAS(&fault->extent_plus_one, 0, extent + 1) == 0) fault->position = position;
    return -1;
}
