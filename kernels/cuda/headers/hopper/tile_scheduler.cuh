// Gives out attention's tiles to persistent blocks. In each wave, every block takes one tile.
//
// Under a causal mask tiles differ in cost. They are then listed from the longest to the shortest, and the waves go
// through the blocks forwards and backwards in turn, which evens out their shares with no counter in memory. The list
// covers only a section of the batches at a time, so that what is streamed stays in L2. Sections fall and rise in
// turn, so that cost never jumps within a wave, and the last one falls, so that the shortest tiles end the launch.
#pragma once
#include "hopper/pipeline.cuh"
#include "mask.cuh"

enum class Longest { NONE, FIRST, LAST };

template <Longest LONGEST> struct TileScheduler {
    // A section is this many waves. In self-attention with heads of 128, it streams about 32 MiB.
    static constexpr int WAVES_IN_A_SECTION = 4;

    int batches, tiles;

    // The block's position in the list at a wave.
    static DEVICE int position(int wave) {
        return wave * gridDim.x + (wave % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
    }

    // Calls `visit(wave, batch, tile)`.
    template <class Visit> DEVICE void each(Visit visit) const {
        ROLLED for (int wave = 0; position(wave) < batches * tiles; ++wave) {
            int batch = position(wave), tile;
            if constexpr (LONGEST == Longest::NONE) {
                tile = take_digit(batch, tiles);
            } else {
                const int size = greatest(quotient(int(WAVES_IN_A_SECTION * gridDim.x), tiles), 1);
                tile = take_digit(batch, size * tiles);
                const bool falls = (tiles_in(batches, size) - batch) % 2;
                batch = batch * size + take_digit(tile, least(size, batches - batch * size));
                if (falls == (LONGEST == Longest::LAST)) tile = tiles - 1 - tile;
            }
            visit(wave, batch, tile);
        }
    }
};

// `reach_of`, without its shuffles unless the step is RANGED, which means that `needed` is narrower than `band`. A
// band's ends are affine in the query, so those of the first and the last bound the rest.
template <class S> DEVICE Reach block_reach(const S& step, int batch, int first_query) {
    if constexpr (S::RANGED && !S::LISTED) {
        const auto agreed = [](Span span) { return Span{uniform(span.begin), uniform(span.end)}; };
        const Reach reach = reach_of(step, batch, first_query);
        return {agreed(reach.visited), agreed(reach.unmasked)};
    } else {
        const Span first = step.band(batch, first_query);
        const Span last = step.band(batch, least(first_query + S::QUERIES, step.queries()) - 1);
        if constexpr (S::LISTED) return listed_reach<false>(step, batch, first_query, Intersect()(first, last));
        else return {Cover()(first, last), Intersect()(first, last)};
    }
}

// The tiles of SIZE that cover what a block must visit. TMA lets them start anywhere. There is always one, which
// spares the pipeline a special case: what a block need not visit, it still may.
template <bool LISTED, int SIZE> struct TileRange {
    Reach reach;
    int first, count;

    DEVICE explicit TileRange(Reach reach)
        : reach(reach),
          first(reach.visited.begin < reach.visited.end ? reach.visited.begin : 0),
          count(tiles_in(greatest((LISTED ? uniform(reach.visited.end) : reach.visited.end) - first, 1), SIZE)) {}

    // The whole warp must call these.
    DEVICE int start(int tile) const { return LISTED ? uniform(reach.list[tile]) : first + tile * SIZE; }
    DEVICE bool is_masked(int start) const { return !reach.unmasked.holds(Span{start, start + SIZE}); }
};
