// One warp's share of a product that has 16 rows at most, for dense and for encoded weights.
//
// The sides are exchanged: 16 columns of B are the first operand of `mma`, and 8 rows of A the second, which wastes
// half as much. B stays in the type that memory holds. A step takes 32 bytes of its depth, and of each 16 a lane has
// one word for each of its columns. The lane reads the terms of A that match that word, since a sum may go in
// any order.
#pragma once
#include "encoded.cuh"
#include "fold.cuh"

// What does not depend on the kind of B, whose elements have BITS. `value[j][i]` is the lane's sum for column
// `8 * j + own_quad()`. Without tensor cores, each lane of a quad has a part of that sum for every row.
template <class Math, class A, int BITS, int ROWS, int COLUMNS> struct NarrowSums {
    static constexpr bool TENSOR_CORES = Math::TENSOR_CORES;
    static constexpr int IN_WORD = 32 / BITS, HALF_STEP = 4 * IN_WORD, STEP = 2 * HALF_STEP;
    static constexpr int OWN_COLUMNS = COLUMNS / 8, OWN_ROWS = TENSOR_CORES ? (ROWS + 7) / 8 * 2 : ROWS;
    using Sum = typename Math::Sum;
    using Sums = Pack<Pack<Sum, OWN_ROWS>, OWN_COLUMNS>;
    using Term = typename A::Element;

    Sums value = {};

    // Which of 8 rows is column `n` of `mma`'s second operand. Reversing the bits keeps reads of 8 and 16 bytes free of
    // bank conflicts.
    static DEVICE int row_of(int n) { return IN_WORD * A::SIZE > 16 ? n : (n & 1) << 2 | (n & 2) | n >> 2; }

    // The lane's words of B, by column and half of the step.
    template <class B> static DEVICE auto read_words(const B& b, int column, int depth) {
        Pack<Pack<u32, 2>, OWN_COLUMNS> words;
        UNROLL for (int j = 0; j < OWN_COLUMNS; j += 2) {
            const auto quarters = load_words<true>(b, column + 8 * j, depth);
            EACH(4) words[j + e % 2][e / 2] = quarters[e];
        }
        return words;
    }

    // The terms of a row that match the lane's words in so many HALVES of a step.
    template <int HALVES> static DEVICE auto read_terms(const A& a, int row, int depth) {
        constexpr int AT_ONCE = A::DEPTH_MAJOR ? least(IN_WORD, A::CHUNK) : 1;
        using Word = Bits<AT_ONCE * A::SIZE>;
        Pack<Word, HALVES * IN_WORD / AT_ONCE> words;
        EACH(HALVES * IN_WORD / AT_ONCE) {
            const int half = e * AT_ONCE / IN_WORD, own_depth = lane_in_quad() * IN_WORD + e * AT_ONCE % IN_WORD;
            const int first = depth + half * HALF_STEP;
            const int at = A::DEPTH_MAJOR ? a.at(0, first, row, own_depth) : a.at(first, 0, own_depth, row);
            words[e] = *shared_pointer<Word>(at);
        }
        return bit_cast<Pack<Term, HALVES * IN_WORD>>(words);
    }

    // Values as the registers of a product in T.
    template <class T, class From, int N> static DEVICE auto as_operand(const Pack<From, N>& values) {
        Pack<u32, N * sizeof(T) / 4> words;
        if constexpr (TENSOR_CORES && is_same<T, f32> && is_same<From, f32>) {
            EACH(N) words[e] = round_to_tf32(values[e]);
        } else if constexpr (is_same<T, From> || sizeof(T) == 1) {
            words = bit_cast<decltype(words)>(values);
        } else if constexpr (is_half<T>) {
            EACH(N / 2) words[e] = convert_pair<T>(convert<f32>(values[2 * e]), convert<f32>(values[2 * e + 1]));
        } else {
            EACH(N) words[e] = __float_as_uint(convert<f32>(values[e]));
        }
        return words;
    }

    // Adds the products, in T, of each column's `weights` with the matching `terms(row)` of each of the first `rows`.
    template <class T, int N, class Terms>
    static DEVICE void multiply(Sums& sums, const Pack<Pack<u32, N>, OWN_COLUMNS>& weights, int rows, Terms terms) {
        if constexpr (TENSOR_CORES) {
            UNROLL for (int i = 0; i < OWN_ROWS; i += 2) {
                const Pack<u32, N> x = terms((4 * i + row_of(own_quad())) % ROWS);
                UNROLL for (int n = 0; n < N; n += 2) {
                    UNROLL for (int j = 0; j < OWN_COLUMNS; j += 2) {
                        const auto &upper = weights[j], &lower = weights[j + 1];
                        const Pack<u32, 4> w = {upper[n], lower[n], upper[n + 1], lower[n + 1]};
                        mma<T>(&sums[j][i], &sums[j + 1][i], w, x[n], x[n + 1]);
                    }
                }
            }
        } else {
            UNROLL for (int i = 0; i < ROWS; ++i) {
                if (i > 0 && i % 4 == 0 && i >= rows) break;
                const Pack<u32, N> x = terms(i);
                UNROLL for (int j = 0; j < OWN_COLUMNS; ++j) {
                    EACH(N) sums[j][i] = fmaf(__uint_as_float(weights[j][e]), __uint_as_float(x[e]), sums[j][i]);
                }
            }
        }
    }

    // Calls `put(row, column, sum)` once for each of the warp's sums.
    template <class Put> DEVICE void each_sum(Put put) const {
        UNROLL for (int j = 0; j < OWN_COLUMNS; ++j) {
            UNROLL for (int i = 0; i < OWN_ROWS; ++i) {
                const int row = TENSOR_CORES ? i / 2 * 8 + row_of(2 * lane_in_quad() + i % 2) : i;
                const Sum sum = TENSOR_CORES ? value[j][i] : across_lanes(value[j][i], 4, ::Sum());
                if (TENSOR_CORES ? row < ROWS : lane_in_quad() == i % 4) put(row, 8 * j + own_quad(), sum);
            }
        }
    }
};

// Dense weights are multiplied in their own type if the math has it, and otherwise in tf32, which holds either 16-bit
// type exactly.
template <class Math, class A, class B, int ROWS, int COLUMNS>
struct NarrowProduct : NarrowSums<Math, A, 8 * B::SIZE, ROWS, COLUMNS> {
    using Base = typename NarrowProduct::NarrowSums;
    using Stored = typename B::Element;
    using T = Choose<is_same<Stored, typename Math::Element> || B::SIZE == 1, Stored, f32>;

    DEVICE void add(const A& a, int rows, const B& b, int column, int depth) {
        constexpr int COUNT = 2 * Base::IN_WORD;
        const auto words = Base::read_words(b, column, depth);
        Pack<Pack<u32, COUNT * sizeof(T) / 4>, Base::OWN_COLUMNS> weights;
        EACH(Base::OWN_COLUMNS) weights[e] = Base::template as_operand<T>(bit_cast<Pack<Stored, COUNT>>(words[e]));
        Base::template multiply<T>(this->value, weights, rows, [&](int row) {
            return Base::template as_operand<T>(Base::template read_terms<2>(a, row, depth));
        });
    }
};

// Encoded weights are multiplied as small whole numbers, which are exact, and each group's sums are then scaled in f32.
// With few rows there are fewer sums than weights, so that is also less work.
template <class Math, class A, class From, class Stored, int OUTER, int DEPTH, int ROWS, int COLUMNS>
struct NarrowProduct<Math, A, EncodedTile<From, Stored, OUTER, DEPTH>, ROWS, COLUMNS>
    : NarrowSums<Math, A, From::BITS, ROWS, COLUMNS> {
    using Base = typename NarrowProduct::NarrowSums;
    using B = EncodedTile<From, Stored, OUTER, DEPTH>;
    static constexpr bool IS_WHOLE = is_same<typename B::Zero, u8>;
    static constexpr bool IN_PAIRS = is_half<typename Math::Element> && B::BITS == 4 && IS_WHOLE;
    using T = Choose<IN_PAIRS, typename Math::Element, f32>;
    static constexpr int IN_WORD = Base::IN_WORD, HALF_STEP = Base::HALF_STEP, OWN_COLUMNS = Base::OWN_COLUMNS;
    using Words = Pack<u32, IN_WORD * sizeof(T) / 4>;

    static DEVICE Words levels(u32 word, typename B::Zero zero) {
        if constexpr (IN_PAIRS) return B::template paired_levels<T>(word, zero);
        else if constexpr (IS_WHOLE) return bit_cast<Words>(B::template levels<IN_WORD>(word, zero));
        else return Base::template as_operand<T>(B::template levels<IN_WORD>(word, zero));
    }

    static DEVICE Words terms(const A& a, int row, int depth) {
        const auto terms = Base::template read_terms<1>(a, row, depth);
        auto ordered = terms;
        if constexpr (IN_PAIRS) EACH(8) ordered[e] = terms[e / 2 + e % 2 * 4];
        return Base::template as_operand<T>(ordered);
    }

    DEVICE void add(const A& a, int rows, const B& b, int column, int first_depth) {
        // A quad's words may lie in two groups. `mma` adds up all four, so each group then takes a turn.
        constexpr int TURNS = Math::TENSOR_CORES ? greatest(HALF_STEP / B::GROUP, 1) : 1;
        const int own_depth = HALF_STEP > B::GROUP ? lane_in_quad() * IN_WORD : 0;
        const auto words = Base::read_words(b.codes(), column, quotient(first_depth, 8 / B::BITS));
        UNROLL for (int half = 0; half < 2; ++half) {
            const int depth = first_depth + half * HALF_STEP;
            Pack<Words, OWN_COLUMNS> weights;
            EACH(OWN_COLUMNS) {
                weights[e] = levels(words[e][half], b.zero(column + 8 * e, own_quad(), depth + own_depth));
            }
            UNROLL for (int turn = 0; turn < TURNS; ++turn) {
                typename Base::Sums sums = {};
                Base::template multiply<T>(sums, weights, rows, [&](int row) {
                    return TURNS == 1 || own_depth / B::GROUP == turn ? terms(a, row, depth) : Words{};
                });
                const int in_group = depth + (TURNS > 1 ? turn * B::GROUP : own_depth);
                UNROLL for (int j = 0; j < OWN_COLUMNS; ++j) {
                    const f32 scale = b.scale(column + 8 * j, own_quad(), in_group);
                    EACH(Base::OWN_ROWS) this->value[j][e] = fmaf(sums[j][e], scale, this->value[j][e]);
                }
            }
        }
    }
};
