// A recurrence in one launch, with the recurrent weights in shared memory throughout.
//
// A chain is some rows of the batch in one direction. A team of SHARES blocks takes it through its ticks, each of which
// is one stage of one frame. A share is UNITS of the hidden units, with all their gates. LANES threads divide the depth
// of one unit's products for ROWS rows, and then run its cell. States pass from tick to tick through the workspace,
// which has two sets of them, so one barrier a tick is enough.
#pragma once
#include "roster.cuh"

// Hides where a pointer came from. If it may be a `__restrict__` operand, the compiler reads through it with
// `ld.global.nc`, even when it may also be the workspace, whose writes such a load need not see.
template <class T> DEVICE const T* writable(const T* pointer) {
    u64 address = __cvta_generic_to_global(pointer);
    asm("" : "+l"(address));
    return static_cast<const T*>(__cvta_global_to_generic(address));
}

template <class Step> struct Chain {
    using T = typename Step::Real;
    using Weight = typename Step::Weight;
    static constexpr int HIDDEN = Step::HIDDEN, GATES = Step::GATES, ROWS = Step::ROWS, LANES = Step::LANES;
    static constexpr int UNITS = Step::UNITS, VECTOR = Step::VECTOR, THREADS = Step::THREADS;

    const Step& step;
    int direction, first_row, rows;
    // The weights of the first KEPT units of one share, by unit and gate.
    Weight* kept;
    int kept_share;

    DEVICE const Weight* weights(int gate, int unit) const {
        return step.weights() + (i64(direction * GATES + gate) * HIDDEN + unit) * HIDDEN;
    }

    DEVICE void keep_weights() const {
        using Word = Bits<VECTOR * sizeof(Weight)>;
        constexpr int WORDS = HIDDEN / VECTOR;
        const int units = least(Step::KEPT, HIDDEN - kept_share * UNITS);
        // The compiler may widen a load of the last weights to 16 bytes, so the last word is repeated up to there.
        const int words = units * GATES * WORDS, filled = (words * sizeof(Word) + 15) / 16 * 16 / sizeof(Word);
#pragma unroll 4
        for (int place = threadIdx.x; place < filled; place += THREADS) {
            const int word = least(place, words - 1);
            const Weight* from = weights(word / WORDS % GATES, kept_share * UNITS + word / WORDS / GATES);
            reinterpret_cast<Word*>(kept)[place] = reinterpret_cast<const Word*>(from)[word % WORDS];
        }
    }

    // The elements of one state in all rows and directions, and where a row starts among them.
    DEVICE i64 state_length() const { return i64(Step::DIRECTIONS) * step.batch() * HIDDEN; }
    DEVICE i64 start_of(int row) const { return (i64(direction) * step.batch() + row) * HIDDEN; }
    DEVICE T* passed(int parity, int state) const {
        return static_cast<T*>(step.workspace) + (parity * Step::STATES + state) * state_length();
    }

    // A lane's part of the products of some rows with COUNT gates, which lie `pitch` apart.
    template <int COUNT>
    DEVICE void multiply(const Weight* gates, i64 pitch, const T* (&states)[ROWS], T (&sums)[ROWS][COUNT]) const {
        constexpr int UNROLLED = ROWS * VECTOR * sizeof(T) > 64 ? 1 : 2;
#pragma unroll UNROLLED
        for (int k = threadIdx.x % LANES * VECTOR; k < HIDDEN; k += LANES * VECTOR) {
            Pack<T, VECTOR> factors[ROWS];
            UNROLL for (int r = 0; r < ROWS; ++r) factors[r] = load<T, VECTOR>(states[r] + k);
            UNROLL for (int gate = 0; gate < COUNT; ++gate) {
                const auto row = load<T, VECTOR>(gates + gate * pitch + k);
                UNROLL for (int r = 0; r < ROWS; ++r) EACH(VECTOR) sums[r][gate] += factors[r][e] * row[e];
            }
        }
    }

    // Adds up the lanes' parts, so that each LANES / ROWS lanes hold one row's products in `sums[0]`. While a lane has
    // several rows it gives half of them away, which saves most of the shuffles.
    template <int COUNT> static DEVICE void add_lanes(T (&sums)[ROWS][COUNT]) {
        UNROLL for (int half = ROWS / 2; half > 0; half /= 2) {
            const int distance = LANES / ROWS * half;
            const bool is_upper = threadIdx.x & distance;
            UNROLL for (int r = 0; r < half; ++r) EACH(COUNT) {
                const T lower = sums[r][e], upper = sums[r + half][e];
                const auto swap = [=](u32 word) { return __shfl_xor_sync(WHOLE_WARP, word, distance); };
                sums[r][e] = (is_upper ? upper : lower) + shuffle_words(is_upper ? lower : upper, swap);
            }
        }
        EACH(COUNT) sums[0][e] = across_lanes(sums[0][e], LANES / ROWS, Sum());
    }

    // Does one stage for one share, after `count` frames.
    template <int STAGE> DEVICE void advance(int count, int share) const {
        constexpr int FIRST = Step::first_gate(STAGE), COUNT = Step::first_gate(STAGE + 1) - FIRST;
        constexpr bool ENDS_FRAME = STAGE + 1 == Step::STAGES;
        const bool is_first = STAGE == 0 && count == 0, is_last = ENDS_FRAME && count + 1 == step.frames();
        const int frame = step.is_reversed(direction) ? step.frames() - 1 - count : count;
        const int parity = (u32(count) * Step::STAGES + STAGE) % 2, items = tiles_in(rows, ROWS) * UNITS;
        const auto before = [&](int state) { return writable(is_first ? step.initial(state) : passed(parity, state)); };

        // Whole warps go round together, for the shuffles. Lanes beyond the work repeat its last part, and store nothing.
        ROLLED for (int of_warp = threadIdx.x / 32 * (32 / LANES); of_warp < items; of_warp += THREADS / LANES) {
            const int item = of_warp + threadIdx.x % 32 / LANES, tile = least(item, items - 1) / UNITS;
            const int wanted_unit = share * UNITS + item % UNITS, unit = least(wanted_unit, HIDDEN - 1);
            const int wanted_row = tile * ROWS + threadIdx.x % LANES / (LANES / ROWS);
            const int row = first_row + least(wanted_row, rows - 1);
            const i64 place = (i64(frame) * step.batch() + row) * Step::DIRECTIONS + direction;

            // These loads are under way during the products.
            T inputs[COUNT], old[Step::STATES];
            EACH(COUNT) inputs[e] = step.inputs()[(place * GATES + FIRST + e) * HIDDEN + unit];
            EACH(Step::STATES) old[e] = STAGE > 0 || e < Step::CARRIED ? before(e)[start_of(row) + unit] : T(0);
            const bool is_live = frame < step.length(row);

            const T* states[ROWS];
            EACH(ROWS) states[e] = before(0) + start_of(first_row + least(tile * ROWS + e, rows - 1));
            T sums[ROWS][COUNT] = {};
            const int in_share = unit - share * UNITS;
            if (share == kept_share && in_share < Step::KEPT) {
                multiply(kept + (in_share * GATES + FIRST) * HIDDEN, HIDDEN, states, sums);
            } else {
                multiply(weights(FIRST, unit), i64(HIDDEN) * HIDDEN, states, sums);
            }
            add_lanes(sums);

            T next[Step::STATES] = {};
            step.cell(STAGE, direction, unit, inputs, sums[0], old, next);
            if (item >= items || wanted_unit != unit || wanted_row >= rows || threadIdx.x % (LANES / ROWS) != 0) continue;
            EACH(ENDS_FRAME ? Step::CARRIED : Step::STATES) {
                T* after = is_last ? step.result() + (i64(step.frames()) + e) * state_length() : passed(1 - parity, e);
                after[start_of(row) + unit] = is_live ? next[e] : old[e];
            }
            if (ENDS_FRAME) step.result()[place * HIDDEN + unit] = is_live ? next[0] : T(0);
        }
    }

    // Does a frame's stages from this one on.
    template <int STAGE = 0> DEVICE void run_frame(int count, Roster<Step::SHARES>& roster) const {
        if (STAGE > 0 || count > 0) roster.synchronise();
        ROLLED for (int share = roster.member; share < Step::SHARES; share += roster.members) advance<STAGE>(count, share);
        if constexpr (STAGE + 1 < Step::STAGES) run_frame<STAGE + 1>(count, roster);
    }
};

template <class Step> DEVICE void recur(const Step& step) {
    extern __shared__ __align__(16) char kept_weights[];
    const int team = blockIdx.x / Step::SHARES, teams = gridDim.x / Step::SHARES;
    const int chain_rows = step.chain_rows, groups = tiles_in(step.batch(), chain_rows);
    Roster<Step::SHARES> roster(step.counters, team, blockIdx.x % Step::SHARES, step.frames() > 1 || Step::STAGES > 1);
    ROLLED for (int number = team; number < Step::DIRECTIONS * groups && roster.member < roster.members; number += teams) {
        const int first_row = modulo(number, groups) * chain_rows;
        // A single frame reads each weight once, so a copy would only delay it.
        const Chain<Step> chain{step,
                                quotient(number, groups),
                                first_row,
                                least(chain_rows, step.batch() - first_row),
                                reinterpret_cast<typename Step::Weight*>(kept_weights),
                                step.frames() > 1 ? roster.member : -1};
        if (chain.kept_share >= 0) {
            __syncthreads();
            chain.keep_weights();
            __syncthreads();
        }
        ROLLED for (int count = 0; count < step.frames(); ++count) chain.run_frame(count, roster);
    }
    roster.leave();
}
