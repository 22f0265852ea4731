// Takes a block's sums through shared memory to the step's epilogue.
//
// In registers a lane has two neighbouring sums at most. From shared memory it can take a whole run along whichever
// side the results are contiguous on, so the epilogue's loads and stores are wide and coalesced, and its code is
// one short loop instead of a copy for each register.
#pragma once
#include "tile.cuh"
#include "totals.cuh"

// How generated code describes an epilogue. The step runs it in two halves, on a run of points at a time:
//
//   Shape::Values evaluate(Shape, batch, row, column, Pack<T, RUN> product, Pack<T, RUN> paired)
//   void write(Shape, batch, row, column, Shape::Values)
//
// The first has all the loads, and the second all the stores. A kernel evaluates up to AT_ONCE runs before it writes
// any, so that their loads overlap, and so that the compiler works out only once what they share, such as a row's
// factor.
//
// The runs lie along the rows or the columns. A paired product has two SIDES, and other products pass one sum twice.
// If the step HAS_TOTALS, the runs lie along the columns, and the values include `row_terms` or `column_terms`.
template <bool ALONG_ROWS_, int RUN_, int AT_ONCE_, int SIDES_, bool HAS_TOTALS_> struct Epilogue {
    static constexpr bool ALONG_ROWS = ALONG_ROWS_, HAS_TOTALS = HAS_TOTALS_;
    static constexpr int RUN = RUN_, AT_ONCE = AT_ONCE_, SIDES = SIDES_;
};

// ROWS x COLUMNS sums at the start of shared memory, in PARTS that are still to be added up. The parts of the paired
// sums follow those of the first.
template <class T, int ROWS, int COLUMNS, int PARTS, class Shape> struct Staging {
    static constexpr bool ALONG_ROWS = Shape::ALONG_ROWS;
    static constexpr int LINES = ALONG_ROWS ? COLUMNS : ROWS, LENGTH = ALONG_ROWS ? ROWS : COLUMNS;
    // The padding spreads what a warp writes at once over all the banks.
    static constexpr int PITCH = LENGTH + (ALONG_ROWS ? 4 : 8);
    static constexpr int BYTES = Shape::SIDES * PARTS * LINES * PITCH * sizeof(T);
    static constexpr int RUN = Shape::RUN, RUNS = LENGTH / RUN, ALL = LINES * RUNS;

    static DEVICE T* at(int part, int line, int position) {
        return shared_pointer<T>(((part * LINES + line) * PITCH + position) * int(sizeof(T)));
    }

    static DEVICE T* sum_at(int part, int row, int column) {
        return ALONG_ROWS ? at(part, column, row) : at(part, row, column);
    }

    template <class Sums> static DEVICE void put(const Sums& sums, int part, int first_row, int first_column) {
        UNROLL for (int i = 0; i < Sums::OWN_ROWS; ++i) {
            EACH(Sums::OWN_COLUMNS) {
                const int row = first_row + Sums::row(i), column = first_column + Sums::column(e);
                *sum_at(part, row, column) = sums.value[i][e];
            }
        }
    }

    // Runs are numbered along the lines.
    static DEVICE int line_of(u32 run) { return run / RUNS; }
    static DEVICE int position_of(u32 run) { return run % RUNS * RUN; }

    static DEVICE Pack<T, RUN> sums_of(u32 run, int side) {
        auto sums = load<T, RUN>(at(side * PARTS, line_of(run), position_of(run)));
        UNROLL for (int part = 1; part < PARTS; ++part) {
            const auto more = load<T, RUN>(at(side * PARTS + part, line_of(run), position_of(run)));
            EACH(RUN) sums[e] = op::add(sums[e], more[e]);
        }
        return sums;
    }

    // A thread's terms of the step's totals. Its runs all have the same columns, so it adds up a column's as they come.
    template <int THREADS, class Step, bool = Shape::HAS_TOTALS> struct Totals {
        static_assert(!ALONG_ROWS && THREADS % RUNS == 0);
        static constexpr int LANES = least(RUNS, 32), DOWN = least(THREADS / RUNS, ROWS);

        TotalParts<Step, ROWS, LANES * RUN> parts;
        Pack<f32, RUN> of_columns[greatest(Step::COLUMN_TOTALS, 1)] = {};

        // Whole warps must call it.
        DEVICE void add(const typename Shape::Values& values, int row, int column, bool is_inside) {
            if constexpr (Step::ROW_TOTALS > 0) {
                UNROLL for (int total = 0; total < Step::ROW_TOTALS; ++total) {
                    f32 sum = 0;
                    EACH(RUN) sum += values.row_terms[total][e];
                    sum = across_lanes(sum, LANES, Sum());
                    if (is_inside && threadIdx.x % LANES == 0) parts.leave_for_row(total, row, column, sum);
                }
            }
            if constexpr (Step::COLUMN_TOTALS > 0) {
                UNROLL for (int total = 0; total < Step::COLUMN_TOTALS; ++total) {
                    EACH(RUN) of_columns[total][e] += values.column_terms[total][e];
                }
            }
        }

        // The threads that share columns meet where the sums were.
        DEVICE void finish(int first_row, int first_column) const {
            if constexpr (Step::COLUMN_TOTALS > 0) {
                static_assert(COLUMNS <= THREADS && sizeof(T) >= sizeof(f32));
                const auto place = [](int line, int column) { return shared_pointer<f32>(0) + line * PITCH + column; };
                UNROLL for (int total = 0; total < Step::COLUMN_TOTALS; ++total) {
                    __syncthreads();
                    if (line_of(threadIdx.x) < DOWN) {
                        EACH(RUN) *place(line_of(threadIdx.x), position_of(threadIdx.x) + e) = of_columns[total][e];
                    }
                    __syncthreads();
                    const int column = first_column + threadIdx.x;
                    if (threadIdx.x >= COLUMNS || column >= parts.step.columns()) continue;
                    f32 sum = 0;
                    EACH(DOWN) sum += *place(e, threadIdx.x);
                    parts.leave_for_column(total, first_row, column, sum);
                }
            }
            if constexpr (Step::ROW_TOTALS > 0) {
                parts.template finish_rows<WholeBlock, THREADS>(first_row, tiles_in(parts.step.columns(), COLUMNS));
            }
        }
    };

    template <int THREADS, class Step> struct Totals<THREADS, Step, false> {
        const Step& step;

        DEVICE void add(const typename Shape::Values&, int, int, bool) {}
        DEVICE void finish(int, int) const {}
    };

    // Runs the epilogue on those of the sums that lie within `rows` x `columns`. The whole block must call it.
    template <int THREADS, class Step>
    static DEVICE void drain(const Step& step, int batch, int first_row, int first_column, int rows, int columns) {
        const auto row = [&](u32 run) { return first_row + (ALONG_ROWS ? position_of(run) : line_of(run)); };
        const auto column = [&](u32 run) { return first_column + (ALONG_ROWS ? line_of(run) : position_of(run)); };
        const auto evaluate = [&](u32 run) {
            const auto product = sums_of(run, 0), paired = sums_of(run, Shape::SIDES - 1);
            return step.evaluate(Shape{}, batch, row(run), column(run), product, paired);
        };
        Totals<THREADS, Step> totals{{step}};
        // Only where the whole tile is inside does no branch come between the loads.
        constexpr int AT_ONCE = least(Shape::AT_ONCE, ALL / THREADS);
        constexpr bool BATCHES = AT_ONCE > 1 && ALL % (greatest(AT_ONCE, 1) * THREADS) == 0;
        if (BATCHES && first_row + ROWS <= rows && first_column + COLUMNS <= columns) {
            if constexpr (BATCHES) {
                ROLLED for (int first = 0; first < ALL; first += AT_ONCE * THREADS) {
                    typename Shape::Values values[AT_ONCE];
                    EACH(AT_ONCE) values[e] = evaluate(first + e * THREADS + threadIdx.x);
                    EACH(AT_ONCE) {
                        const u32 run = first + e * THREADS + threadIdx.x;
                        step.write(Shape{}, batch, row(run), column(run), values[e]);
                        totals.add(values[e], row(run), column(run), true);
                    }
                }
            }
        } else {
            ROLLED for (int first = 0; first < ALL; first += THREADS) {
                const u32 run = first + threadIdx.x;
                const bool is_inside = (ALL % THREADS == 0 || run < ALL) && row(run) < rows && column(run) < columns;
                typename Shape::Values values = {};
                if (is_inside) {
                    values = evaluate(run);
                    step.write(Shape{}, batch, row(run), column(run), values);
                }
                totals.add(values, row(run), column(run), is_inside);
            }
        }
        totals.finish(first_row, first_column);
    }
};
