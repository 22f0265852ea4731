// Which part of a product a tile is.
//
// In a grouped product the batches are groups, and each takes a range of the rows or of the depth. Every warp works
// those out for itself, from the ends in device memory, so the host need only know how many tiles there can be. As in
// `Grouped::ranges`, an end that is out of order or out of range is moved to the nearest place that is neither.
//
// The step gives:
//   GROUPED                                       which role is cut into groups, if any
//   groups(), group_end(batch)                    if one is
//   rows(), columns(), depth()                    the product's extents
#pragma once
#include "fold.cuh"
#include "index.cuh"

enum class Grouped { NONE, ROWS, DEPTH };

// A tile's corner, the end of its batch's rows, and the depth that it sums over.
struct Place {
    int batch, row, column, end_row, first_depth, end_depth;
};

template <class S> DEVICE int clamped_end(const S& step, int group, int extent) {
    return greatest(least(step.group_end(group), i64(extent)), i64(0));
}

// The tiles down a product with grouped rows. Each group starts a new one, and so do the rows after the last group.
template <int ROWS> struct RowTiles {
    int count = 0;
    // Of the tile that was asked for. One past the last has no rows.
    int group = 0, row = 0, end_row = 0;

    // The whole warp must call it. A lane takes every 32nd group.
    template <class S> DEVICE RowTiles(const S& step, int wanted) {
        const int lane = threadIdx.x % 32;
        int start = 0;
#pragma unroll 4
        for (int first = 0; first <= step.groups(); first += 32) {
            const int own = first + lane;
            const int given = own < step.groups() ? clamped_end(step, own, step.rows()) : step.rows();
            const int end = scan_warp(greatest(given, start), Max()), before = __shfl_up_sync(WHOLE_WARP, end, 1);
            const int begin = lane == 0 ? start : before, tiles = tiles_in(end - begin, ROWS);
            const int through = count + scan_warp(tiles, Sum()), nth = wanted - (through - tiles);
            if (within(nth, tiles)) group = own, row = begin + nth * ROWS, end_row = end;
            start = __shfl_sync(WHOLE_WARP, end, 31);
            count = __shfl_sync(WHOLE_WARP, through, 31);
        }
        group = __reduce_max_sync(WHOLE_WARP, group);
        row = __reduce_max_sync(WHOLE_WARP, row);
        end_row = __reduce_max_sync(WHOLE_WARP, end_row);
    }
};

// The place of a batch's `nth` tile of rows. If the rows are grouped, `nth` counts through all the groups instead.
// In a grouped product the whole warp must call it, once the launch ahead has ended.
template <int ROWS, class S> DEVICE Place place_at(const S& step, int batch, int nth, int column) {
    if constexpr (S::GROUPED == Grouped::ROWS) {
        const RowTiles<ROWS> tile(step, nth);
        const bool has_terms = tile.group < step.groups() && tile.row < tile.end_row;
        return {has_terms ? tile.group : 0, tile.row, column, tile.end_row, 0, has_terms ? step.depth() : 0};
    } else if constexpr (S::GROUPED == Grouped::DEPTH) {
        int first = 0;
        for (int group = threadIdx.x % 32; group < batch; group += 32) {
            first = greatest(first, clamped_end(step, group, step.depth()));
        }
        const int end = clamped_end(step, batch, step.depth());
        first = __reduce_max_sync(WHOLE_WARP, first);
        return {batch, nth * ROWS, column, step.rows(), first, greatest(first, end)};
    } else {
        return {batch, nth * ROWS, column, step.rows(), 0, step.depth()};
    }
}

// The place of one of so many `tiles`. They go down a band of a few before they move across, so that those running
// together share both operands in L2.
template <int ROWS, int COLUMNS, class S> DEVICE Place own_place(const S& step, int tile, int tiles) {
    constexpr int BAND = 8;
    const int across = tiles_in(step.columns(), COLUMNS);
    const int down = S::GROUPED == Grouped::ROWS ? quotient(tiles, across) : tiles_in(step.rows(), ROWS);
    int batch = tile;
    int band = take_digit(batch, down * across);
    int in_band = take_digit(band, BAND * across);
    const int nth = band * BAND + take_digit(in_band, least(BAND, down - band * BAND));
    return place_at<ROWS>(step, batch, nth, in_band * COLUMNS);
}

// A grouped product's operands as `fill` should see them from one place: what belongs to other groups is absent.
template <class S> struct GroupOperands {
    const S& step;
    Place place;

    template <class From> DEVICE auto address(From from, int batch, int outer, int depth) const {
        return step.address(from, batch, outer, depth);
    }

    template <class From> DEVICE bool present(From from, int batch, int outer, int depth) const {
        const bool is_in_rows = !is_same<From, typename S::A> || outer < place.end_row;
        return step.present(from, batch, outer, depth) & is_in_rows & (depth < place.end_depth);
    }
};

template <class S> DEVICE decltype(auto) operands_at(const S& step, const Place& place) {
    if constexpr (S::GROUPED == Grouped::NONE) return step;
    else return GroupOperands<S>{step, place};
}
