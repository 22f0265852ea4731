// Lists the tiles that a mask leaves, wherever they lie, for a fold's kernel that follows.
//
// A block makes the list for one tile of that kernel's own side: a count, and then where each tile of the other side
// starts. An empty list still has a first entry. A batch here is one mask, which many heads may share.
//
// The step gives, besides what mask.cuh asks for:
//   FOR_KEYS, WARPS                  whether the own side is the keys, and the size of a block
//   tile                             that kernel's queries times 2^16, plus its keys
//   visible(batch, query, key)
//   sharers()                        how many neighbouring batches one list must serve
//   lists()
#pragma once
#include "mask.cuh"

// The whole warp must call it. It stops at the first rows that see a key, so only hidden tiles are read throughout.
template <class S> DEVICE bool sees_any(const S& step, int batch, Span queries, Span keys) {
    const int lane = threadIdx.x % 32;
    ROLLED for (int first = queries.begin; first < queries.end; first += 32) {
        const Span needed = Intersect()(step.needed(batch, least(first + lane, queries.end - 1)), keys);
        if (!__any_sync(WHOLE_WARP, needed.begin < needed.end)) continue;
        bool sees = false;
        ROLLED for (int key = keys.begin + lane; key < keys.end; key += 32) {
#pragma unroll 8
            for (int row = 0; row < 32; ++row) sees |= step.visible(batch, least(first + row, queries.end - 1), key);
        }
        if (__any_sync(WHOLE_WARP, sees)) return true;
    }
    return false;
}

template <class S> DEVICE void list_visible_tiles(const S& step) {
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    const int sides[2] = {int(step.tile >> 16), int(step.tile & 0xffff)}, extents[2] = {step.queries(), step.keys()};
    constexpr int OWN = S::FOR_KEYS, OTHER = !S::FOR_KEYS;
    const auto span = [&](int side, int tile) {
        return Span{tile * sides[side], least((tile + 1) * sides[side], extents[side])};
    };
    int mask = blockIdx.x;
    const Span own = span(OWN, take_digit(mask, tiles_in(extents[OWN], sides[OWN])));
    const int tiles = tiles_in(extents[OTHER], sides[OTHER]);
    int* const list = step.lists() + i64(blockIdx.x) * (1 + tiles) + 1;

    __shared__ int is_seen[S::WARPS];
    int count = 0;
    ROLLED for (int first = 0; first < tiles; first += S::WARPS) {
        const Span other = span(OTHER, least(first + warp, tiles - 1));
        bool sees = false;
        ROLLED for (int sharer = 0; first + warp < tiles && sharer < step.sharers() && !sees; ++sharer) {
            sees = sees_any(step, mask * step.sharers() + sharer, S::FOR_KEYS ? other : own, S::FOR_KEYS ? own : other);
        }
        if (lane == 0) is_seen[warp] = sees;
        __syncthreads();
        const u32 seen = __ballot_sync(WHOLE_WARP, lane < S::WARPS && is_seen[lane]);
        if (sees && lane == 0) list[count + __popc(seen & ((1u << warp) - 1))] = other.begin;
        count += __popc(seen);
        __syncthreads();
    }
    if (threadIdx.x == 0) list[-1] = count;
    if (threadIdx.x == 0 && count == 0) list[0] = 0;
}
