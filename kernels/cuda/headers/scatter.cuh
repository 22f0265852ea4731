// A scatter whose colliding updates land in the order of its points.
//
// The points are cut into pieces of PIECE, each of which goes to an aligned run of addresses. So two pieces have
// all their addresses in common, or none. Every warp reads where each piece goes, and stores those whose runs it
// owns, first to last. An address then belongs to one thread, and the result does not depend on the grid.
//
// The step gives:
//   PIECE, pieces()
//   address(point)      the element that a point updates, or -1 if it is out of range
//   update(point)
#pragma once
#include "fold.cuh"
#include "index.cuh"

// Fibonacci hashing, so that strided positions do not all fall to a few warps.
DEVICE u32 owner_of(u64 run, u32 warps) { return u64(u32(run) * 0x9e3779b9u) * warps >> 32; }

template <class S> DEVICE void scatter_in_order(const S& step) {
    // Looking at several pieces at once overlaps the loads of their positions.
    constexpr int AHEAD = 4;
    const u32 lane = threadIdx.x % 32, warps_in_block = blockDim.x / 32;
    const u32 warp = blockIdx.x * warps_in_block + threadIdx.x / 32, warps = gridDim.x * warps_in_block;
    ROLLED for (i64 first = 0; first < step.pieces(); first += 32 * AHEAD) {
        Pack<i64, AHEAD> starts;
        EACH(AHEAD) {
            const i64 piece = first + 32 * e + lane;
            starts[e] = piece < step.pieces() ? step.address(piece * S::PIECE) : -1;
        }
        EACH(AHEAD) {
            const bool is_own = starts[e] >= 0 && owner_of(u64(starts[e]) / S::PIECE, warps) == warp;
            ROLLED for (u32 own = __ballot_sync(WHOLE_WARP, is_own); own != 0; own &= own - 1) {
                const i64 piece = first + 32 * e + __ffs(own) - 1;
                UNROLL for (int at = 0; at < S::PIECE; at += 32) {
                    if (at + lane < S::PIECE) step.update(piece * S::PIECE + at + lane);
                }
            }
        }
    }
}
