// A program's totals: its sums over all the rows, for each column, or over all the columns, for each row.
//
// Each block or warp leaves the sum of its own terms in `step.totals`, as one part of the total. A row has few parts,
// and the last to arrive adds them up. A column may have thousands, which a second launch adds up.
//
// The step gives:
//   ROW_TOTALS, COLUMN_TOTALS                     how many it has of each kind
//   store_row_total(total, row, sum), store_column_total(total, column, sum)
//   rows(), columns()
#pragma once
#include "arrival.cuh"

// For a product. A part of a column's total covers ROW_SPAN rows, and a part of a row's COLUMN_SPAN columns.
template <class S, int ROW_SPAN, int COLUMN_SPAN> struct TotalParts {
    const S& step;

    DEVICE int in_column() const { return tiles_in(step.rows(), ROW_SPAN); }
    DEVICE int in_row() const { return tiles_in(step.columns(), COLUMN_SPAN); }

    DEVICE f32* of_row(int total, int row) const {
        const i64 of_columns = i64(S::COLUMN_TOTALS) * in_column() * step.columns();
        return step.totals + of_columns + (i64(total) * step.rows() + row) * in_row();
    }

    // Each takes the sum of the part that holds this row and column.
    DEVICE void leave_for_column(int total, int row, int column, f32 sum) const {
        if (in_column() == 1) step.store_column_total(total, column, sum);
        else step.totals[(i64(total) * in_column() + quotient(row, ROW_SPAN)) * step.columns() + column] = sum;
    }

    DEVICE void leave_for_row(int total, int row, int column, f32 sum) const {
        if (in_row() == 1) step.store_row_total(total, row, sum);
        else store_part(of_row(total, row) + quotient(column, COLUMN_SPAN), sum);
    }

    // Each of the `teams` that share a strip of ROW_SPAN rows calls this, after it has left its parts of them.
    template <class Team, int THREADS> DEVICE void finish_rows(int row_in_strip, int teams) const {
        if (in_row() == 1) return;
        // Totals have the upper half of the counters. If those are too few, neighbouring strips share one.
        const int strips = in_column(), sharing = tiles_in(strips, COUNTERS / 2);
        const int counter = quotient(quotient(row_in_strip, ROW_SPAN), sharing), first = counter * sharing;
        const int end = least(first + sharing, strips);
        if (!Team::is_last(step.counters + COUNTERS / 2 + counter, (end - first) * teams)) return;

        constexpr int LANES = lanes_for_a_row(THREADS);
        const int end_row = least(end * ROW_SPAN, step.rows()), lane = Team::member() % LANES;
        ROLLED for (int first_row = first * ROW_SPAN; first_row < end_row; first_row += THREADS / LANES) {
            const int row = first_row + Team::member() / LANES;
            EACH(S::ROW_TOTALS) {
                f32 sum = 0;
#pragma unroll 8
                for (int part = row < end_row ? lane : in_row(); part < in_row(); part += LANES) {
                    sum += load_part(of_row(e, row) + part);
                }
                sum = across_lanes(sum, LANES, Sum());
                if (row < end_row && lane == 0) step.store_row_total(e, row, sum);
            }
        }
    }

    // As many as let a team take a whole strip at once.
    static constexpr int lanes_for_a_row(int threads) {
        int lanes = 32;
        while (lanes > 1 && lanes * ROW_SPAN > threads) lanes /= 2;
        return lanes;
    }
};

// Adds terms to a run of a part that only this thread touches.
template <int N> DEVICE void add_to_part(f32* part, Pack<f32, N> terms, bool is_first) {
    const auto before = is_first ? splat<N>(0.0f) : load<f32, N>(part);
    EACH(N) terms[e] += before[e];
    store<N>(part, terms);
}

// The second launch. `step.totals` holds `step.parts` parts of each total, and each part has every column. A block
// takes 32 columns of one total, and deals the parts among its WARPS.
template <int WARPS, class S> DEVICE void merge_column_totals(const S& step) {
    int total = blockIdx.x;
    const int column = take_digit(total, tiles_in(step.columns(), 32)) * 32 + threadIdx.x;
    f32 sum = 0;
    if (column < step.columns()) {
#pragma unroll 8
        for (int part = threadIdx.y; part < step.parts; part += WARPS) {
            sum += step.totals[(total * step.parts + part) * step.columns() + column];
        }
    }
    sum = across_y<32 * WARPS>(sum, WARPS, Sum());
    if (column < step.columns() && threadIdx.y == 0) step.store_column_total(total, column, sum);
}
