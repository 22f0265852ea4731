// Works out which keys a block of queries has to visit, and which of them need no mask.
//
// The step gives, for a batch and a query, two spans of keys:
//   band()      scores outside it are hidden
//   needed()    within the band, and narrowed by a mask's contents: keys outside it have no weight
// It SKIPS if either leaves any key out. If it is LISTED, an earlier launch has listed its tiles: see visible.cuh.
#pragma once
#include "fold.cuh"
#include "index.cuh"

// The keys begin <= key < end.
struct Span {
    int begin, end;

    // Those of first <= key <= last that exist.
    static DEVICE Span of(i64 first, i64 last, int keys) {
        return {int(least<i64>(greatest<i64>(first, 0), keys)), int(least<i64>(greatest<i64>(last + 1, 0), keys))};
    }

    DEVICE bool holds(int key) const { return begin <= key && key < end; }
    DEVICE bool holds(Span other) const { return begin <= other.begin && other.end <= end; }
};

struct Intersect {
    DEVICE Span operator()(Span a, Span b) const { return {greatest(a.begin, b.begin), least(a.end, b.end)}; }
};

struct Cover {
    DEVICE Span operator()(Span a, Span b) const { return {least(a.begin, b.begin), greatest(a.end, b.end)}; }
};

struct Reach {
    // What some query of the block needs, and what every query's band holds.
    Span visited, unmasked;
    // With a list of tiles, `visited` counts along those as if they were neighbours.
    const int* list = nullptr;

    // Where the tile at a position in `visited` really starts.
    template <bool LISTED, int SIZE> DEVICE int locate(int position) const {
        return LISTED ? list[quotient(position, SIZE)] : position;
    }
};

// What a block streams past its own tile, which is of keys or of queries.
template <bool FOR_KEYS, class S> DEVICE Reach listed_reach(const S& step, int batch, int first_own, Span unmasked) {
    constexpr int OWN = FOR_KEYS ? S::KEYS : S::QUERIES, OTHER = FOR_KEYS ? S::QUERIES : S::KEYS;
    const int own_tiles = tiles_in(FOR_KEYS ? step.keys() : step.queries(), OWN);
    const int pitch = 1 + tiles_in(FOR_KEYS ? step.queries() : step.keys(), OTHER);
    const int* count = step.lists() + (i64(step.mask_of(batch)) * own_tiles + quotient(first_own, OWN)) * pitch;
    return {{0, *count * OTHER}, unmasked, count + 1};
}

// Each warp works it out for the whole block, which saves a barrier.
template <class S> DEVICE Reach reach_of(const S& step, int batch, int first_query) {
    const Span all = {0, step.keys()};
    if constexpr (!S::SKIPS) return {all, all};
    Reach reach = {{all.end, 0}, all};
    EACH((S::QUERIES + 31) / 32) {
        const int query = least(first_query + (32 * e + int(threadIdx.x % 32)) % S::QUERIES, step.queries() - 1);
        const Span needed = step.needed(batch, query);
        if (needed.begin < needed.end) reach.visited = Cover()(reach.visited, needed);
        reach.unmasked = Intersect()(reach.unmasked, step.band(batch, query));
    }
    reach = {across_lanes(reach.visited, 32, Cover()), across_lanes(reach.unmasked, 32, Intersect())};
    if constexpr (S::LISTED) return listed_reach<false>(step, batch, first_query, reach.unmasked);
    else return reach;
}
