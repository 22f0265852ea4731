// Takes a warpgroup's sums to an epilogue without shared memory, which the producer is filling for the next tile.
//
// A lane holds pairs of neighbours. The lanes of a quad trade them until each has whole runs, so that a quad's
// store covers 64 contiguous bytes.
#pragma once
#include "epilogue.cuh"
#include "hopper/wgmma.cuh"

// A lane holds groups of NEIGHBOURS. This transposes each LANES x LANES block of them between the lane's registers and
// the lanes next to it.
template <int NEIGHBOURS, int LANES, int COUNT> DEVICE void trade(f32 (&values)[COUNT]) {
    UNROLL for (int distance = 1; distance < LANES; distance *= 2) {
        const bool upper = lane_in_quad() & distance;
        EACH(COUNT) {
            if (e / NEIGHBOURS & distance) continue;
            const f32 low = values[e], high = values[e + NEIGHBOURS * distance];
            const f32 received = __shfl_xor_sync(WHOLE_WARP, upper ? low : high, distance);
            values[e] = upper ? received : low;
            values[e + NEIGHBOURS * distance] = upper ? high : received;
        }
    }
}

// Adds up a run over the 8 quads of a warp. Two lanes that meet each keep half of what they hold, so quad q is left
// with the sum of element q * COUNT / 8.
template <int DISTANCE = 16, int COUNT> DEVICE f32 sum_across_quads(Pack<f32, COUNT> run) {
    if constexpr (DISTANCE < 4) {
        return run[0];
    } else {
        constexpr int HALF = COUNT / 2, KEPT = greatest(HALF, 1);
        const bool upper = own_lane() & DISTANCE;
        Pack<f32, KEPT> kept;
        EACH(KEPT) {
            const f32 low = run[e], high = run[e + HALF];
            kept[e] = (upper ? high : low) + __shfl_xor_sync(WHOLE_WARP, upper ? low : high, DISTANCE);
        }
        return sum_across_quads<DISTANCE / 2>(kept);
    }
}

// A warp's 16 rows of sums, dealt into runs. In a paired product the sums' columns come from the two sides in turn,
// PERIOD at a time. That is 1 or a multiple of 8, so a lane always holds both sums of a pair.
template <class Shape, class Sums, int PERIOD> struct Runs {
    static constexpr int SIDES = Shape::SIDES, RUN = Shape::RUN, COLUMNS = Sums::COLUMNS / SIDES;
    static constexpr int OWN_COLUMNS = COLUMNS / 4, COUNT = OWN_COLUMNS / RUN;
    static constexpr int NEIGHBOURS = PERIOD == 1 ? 1 : 2, LANES = greatest(RUN / NEIGHBOURS, 1);
    static_assert(LANES <= 4 && OWN_COLUMNS % RUN == 0);

    static DEVICE int column(int run) {
        const int own = (lane_in_quad() % LANES * 4 + lane_in_quad() / LANES * LANES) * NEIGHBOURS, j = run * RUN;
        return own + (j / NEIGHBOURS * 4 * NEIGHBOURS + j % NEIGHBOURS);
    }

    // The whole warp must call it.
    static DEVICE Pack<f32, RUN> take(const Sums& sums, int i, int run, int side) {
        constexpr int OWN_PERIOD = greatest(PERIOD / 4, 1);
        Pack<f32, RUN> own;
        EACH(RUN) {
            const int j = run * RUN + e;
            own[e] = sums.value[i][(j / OWN_PERIOD * SIDES + side) * OWN_PERIOD + j % OWN_PERIOD];
        }
        trade<NEIGHBOURS, LANES>(own.values);
        return own;
    }
};

// A lane's terms of the step's totals, for AT_ONCE runs of columns at a time.
template <class Step, class Runs, int AT_ONCE, bool HAS_TOTALS> struct LaneTotals {
    static constexpr int RUN = Runs::RUN;

    TotalParts<Step, 16, Runs::COLUMNS> parts;
    f32 of_rows[2][greatest(Step::ROW_TOTALS, 1)] = {};
    Pack<f32, RUN> of_columns[AT_ONCE][greatest(Step::COLUMN_TOTALS, 1)] = {};

    template <class Values> DEVICE void add(const Values& values, int i, int run) {
        if constexpr (Step::ROW_TOTALS > 0) {
            UNROLL for (int total = 0; total < Step::ROW_TOTALS; ++total) {
                EACH(RUN) of_rows[i][total] += values.row_terms[total][e];
            }
        }
        if constexpr (Step::COLUMN_TOTALS > 0) {
            UNROLL for (int total = 0; total < Step::COLUMN_TOTALS; ++total) {
                EACH(RUN) of_columns[run][total][e] += values.column_terms[total][e];
            }
        }
    }

    // Whole warps must call these two. `first_row` is the warp's.
    DEVICE void finish_columns(int run, int first_row, int column) {
        if constexpr (Step::COLUMN_TOTALS > 0) {
            EACH(Step::COLUMN_TOTALS) {
                const f32 sum = sum_across_quads(of_columns[run][e]);
                of_columns[run][e] = {};
                if (own_quad() % (8 / RUN) == 0 && column < parts.step.columns()) {
                    parts.leave_for_column(e, first_row, column + own_quad() / (8 / RUN), sum);
                }
            }
        }
    }

    DEVICE void finish_rows(int first_row, int first_column) const {
        if constexpr (Step::ROW_TOTALS > 0) {
            UNROLL for (int i = 0; i < 2; ++i) {
                const int row = first_row + 8 * i + own_quad();
                EACH(Step::ROW_TOTALS) {
                    const f32 sum = across_lanes(of_rows[i][e], 4, Sum());
                    if (lane_in_quad() == 0 && row < parts.step.rows()) parts.leave_for_row(e, row, first_column, sum);
                }
            }
            parts.template finish_rows<WholeWarp, 32>(first_row, parts.in_row());
        }
    }
};

template <class Step, class Runs, int AT_ONCE> struct LaneTotals<Step, Runs, AT_ONCE, false> {
    const Step& step;

    template <class Values> DEVICE void add(const Values&, int, int) {}
    DEVICE void finish_columns(int, int, int) {}
    DEVICE void finish_rows(int, int) const {}
};

// Runs the epilogue `Shape` on those of the sums that lie within `rows` x `columns`.
template <class Shape, int PERIOD = 8, class Step, class Sums>
DEVICE void drain(const Step& step, const Sums& sums, int batch, int first_row, int first_column, int rows,
                  int columns) {
    using Own = Runs<Shape, Sums, PERIOD>;
    constexpr int AT_ONCE = least(Shape::AT_ONCE, Own::COUNT & -Own::COUNT);
    const int warp_row = first_row + Sums::row(0) - own_quad();
    if (Shape::HAS_TOTALS && warp_row >= rows) return;

    LaneTotals<Step, Own, AT_ONCE, Shape::HAS_TOTALS> totals{{step}};
    const auto column = [&](int run) { return first_column + Own::column(run); };
    const auto is_inside = [&](int run) { return columns % Own::COLUMNS == 0 || column(run) < columns; };
    UNROLL for (int first = 0; first < Own::COUNT; first += AT_ONCE) {
        UNROLL for (int i = 0; i < 2; ++i) {
            Pack<f32, Shape::RUN> runs[Own::SIDES][AT_ONCE];
            UNROLL for (int side = 0; side < Own::SIDES; ++side) {
                EACH(AT_ONCE) runs[side][e] = Own::take(sums, i, first + e, side);
            }
            const int row = first_row + Sums::row(i);
            if (row >= rows || !is_inside(first)) continue;
            // A run past the end repeats the first one's loads, so that no branch comes between them.
            typename Shape::Values values[AT_ONCE];
            EACH(AT_ONCE) {
                values[e] = step.evaluate(Shape{}, batch, row, is_inside(first + e) ? column(first + e) : column(first),
                                          runs[0][e], runs[Own::SIDES - 1][e]);
                if (is_inside(first + e)) totals.add(values[e], i, e);
            }
            EACH(AT_ONCE) {
                if (is_inside(first + e)) step.write(Shape{}, batch, row, column(first + e), values[e]);
            }
        }
        EACH(AT_ONCE) totals.finish_columns(e, warp_row, column(first + e));
    }
    totals.finish_rows(warp_row, first_column);
    __syncwarp();
}
