// What a streamed fold keeps for a row while tiles of scores pass. The kernels know nothing else of its kind.
//
// A fold starts as its default value, and has:
//   hidden()                  the score of a key outside the band
//   absorb(scores, scale)     turns a lane's scores into weights, and gives the factor that earlier weights shrink by
//   complete()                joins the four lanes of a quad, which share the row
//   merge(other, scale)       takes in another share of the keys, and gives the factors for the weights of both
//   normalise(weighted)       finishes a sum over the weights
//
// The step gives:
//   Fold, VALUES                         one of the three below, and whether its weights multiply values
//   FINDS_WINNER                         whether the position of the greatest score is wanted
//   SUMS, is_weighted(n)                 how many row sums there are, and which multiply their term by the weight
//   terms(batch, query, key, product)    a term for each of them
//   keep_row(batch, query, max, log_sum, winner, sums)
#pragma once
#include "fold.cuh"
#include "probability.cuh"
#include "softmax.cuh"

// The weights are the softmax of the scores, which are held before their last constant factor, the step's `scale()`.
// A NaN or +inf score makes the sum NaN.
template <class T> struct SoftmaxFold {
    static constexpr bool IS_SOFTMAX = true;

    T max = -infinity<T>(), sum = 0;

    static DEVICE T hidden() { return -infinity<T>(); }

    // The quad agrees on the maximum, but each lane keeps its own part of the sum.
    template <int COUNT> DEVICE T absorb(T (&scores)[COUNT], T scale) {
        const T before = max;
        EACH(COUNT) max = op::max(max, scores[e]);
        max = across_lanes(max, 4, Max());
        const T origin = softmax_origin(max), shrink = softmax_weight(before, origin, scale);
        sum *= shrink;
        EACH(COUNT) sum += scores[e] = softmax_weight(scores[e], origin, scale);
        return shrink;
    }

    DEVICE void complete() { sum = across_lanes(sum, 4, Sum()); }

    DEVICE Pack<T, 2> merge(const SoftmaxFold& other, T scale) {
        const T both = op::max(max, other.max), origin = softmax_origin(both);
        const T own = softmax_weight(max, origin, scale), others = softmax_weight(other.max, origin, scale);
        max = both, sum = sum * own + other.sum * others;
        return {own, others};
    }

    // Where the softmax is NaN, the sum is 0 or NaN, and this gives NaN unless the row is cleared.
    template <ClearedRows CLEARED> DEVICE T normalise(T weighted) const {
        return is_cleared<CLEARED>(max) ? T(0) : weighted * (1 / sum);
    }

    DEVICE T log_sum() const { return max == infinity<T>() ? T(0) : log(sum); }
};

// The weights are the scores themselves, so there is nothing to keep, and no maximum is ever asked for.
template <class T> struct SumFold {
    static constexpr bool IS_SOFTMAX = false;

    T max = 0;

    static DEVICE T hidden() { return 0; }
    template <int COUNT> DEVICE T absorb(T (&)[COUNT], T) { return 1; }
    DEVICE void complete() {}
    DEVICE Pack<T, 2> merge(const SumFold&, T) { return {1, 1}; }
    template <ClearedRows> DEVICE T normalise(T weighted) const { return weighted; }
    DEVICE T log_sum() const { return 0; }
};

// The greatest score, and how many equal it. It has no weights.
template <class T> struct MaxFold {
    static constexpr bool IS_SOFTMAX = false;

    T max = -infinity<T>(), ties = 0;

    static DEVICE T hidden() { return -infinity<T>(); }

    template <int COUNT> DEVICE T absorb(T (&scores)[COUNT], T) {
        const T before = max;
        EACH(COUNT) max = op::max(max, scores[e]);
        if (max != before) ties = 0;
        EACH(COUNT) ties += scores[e] == max;
        return 1;
    }

    DEVICE void complete() {
        *this = across_lanes(*this, 4, [](MaxFold a, MaxFold b) { return a.merge(b, 1), a; });
    }

    DEVICE Pack<T, 2> merge(const MaxFold& other, T) {
        const T both = op::max(max, other.max);
        ties = (max == both ? ties : 0) + (other.max == both ? other.ties : 0), max = both;
        return {1, 1};
    }

    template <ClearedRows> DEVICE T normalise(T weighted) const { return weighted; }
    DEVICE T log_sum() const { return log(ties); }
};

// The first key whose score is NaN, or else the first whose score is the greatest.
template <class T, bool IS_WANTED = true> struct Winner {
    T score = -infinity<T>();
    int key = 0;

    DEVICE bool loses_to(T other) const { return score == score && !(other <= score); }

    // A lane meets its keys in order. Few tiles have a new winner, so only those are searched.
    template <class Scores, int COUNT> DEVICE void challenge(const T (&scores)[COUNT], int first_key) {
        T best = scores[0];
        EACH(COUNT) best = op::max(best, scores[e]);
        if (!loses_to(best)) return;
        score = best;
        UNROLL for (int e = COUNT - 1; e >= 0; --e) {
            if (!(scores[e] < best) && (best == best || scores[e] != scores[e])) key = first_key + Scores::column(e);
        }
    }

    static DEVICE Winner of(Winner a, Winner b) {
        return a.loses_to(b.score) || (!b.loses_to(a.score) && b.key < a.key) ? b : a;
    }
};
template <class T> struct Winner<T, false> {};

template <class T, int COUNT> struct RowSums {
    Pack<T, COUNT> sums = {};
};
template <class T> struct RowSums<T, 0> {};

// A step's fold, with all that it finds besides. What it does not want takes no room. `Tile::partial_bytes` in
// attention/tile.rs must agree with its size.
template <class S, class T = typename S::Math::Sum>
struct Row : S::Fold, Winner<T, S::FINDS_WINNER>, RowSums<T, S::SUMS> {
    using Fold = typename S::Fold;
    using Terms = Pack<T, greatest(S::SUMS, 1)>;

    // A softmax knows no weight until it has seen all of a tile's scores.
    static constexpr bool waits_for_weight(int n) { return Fold::IS_SOFTMAX && S::is_weighted(n); }

    DEVICE Winner<T>& winner() { return *this; }

    // Adds those of a key's terms that need not wait.
    DEVICE void add_terms(const Terms& terms, T score) {
        EACH(S::SUMS) {
            if (!waits_for_weight(e)) this->sums[e] += S::is_weighted(e) ? terms[e] * score : terms[e];
        }
    }

    // Adds the others, for all of the lane's keys in a tile.
    template <int COUNT> DEVICE void add_waiting(const Terms (&terms)[COUNT], const T (&weights)[COUNT], T shrink) {
        UNROLL for (int n = 0; n < S::SUMS; ++n) {
            if (!waits_for_weight(n)) continue;
            this->sums[n] *= shrink;
            EACH(COUNT) this->sums[n] += terms[e][n] * weights[e];
        }
    }

    DEVICE void complete() {
        Fold::complete();
        if constexpr (S::FINDS_WINNER) {
            winner() = across_lanes(winner(), 4, [](Winner<T> a, Winner<T> b) { return Winner<T>::of(a, b); });
        }
        if constexpr (S::SUMS > 0) EACH(S::SUMS) this->sums[e] = across_lanes(this->sums[e], 4, Sum());
    }

    DEVICE Pack<T, 2> merge(const Row& other, T scale) {
        const Pack<T, 2> factors = Fold::merge(other, scale);
        if constexpr (S::FINDS_WINNER) winner() = Winner<T>::of(winner(), other);
        if constexpr (S::SUMS > 0) {
            EACH(S::SUMS) {
                const T own = this->sums[e], others = other.sums[e];
                this->sums[e] = waits_for_weight(e) ? own * factors[0] + others * factors[1] : own + others;
            }
        }
        return factors;
    }

    DEVICE void keep(const S& step, int batch, int query) const {
        int winner = 0;
        Terms sums = {};
        if constexpr (S::FINDS_WINNER) winner = this->key;
        if constexpr (S::SUMS > 0) sums = this->sums;
        EACH(S::SUMS) {
            if (S::is_weighted(e)) sums[e] = Fold::template normalise<ClearedRows::None>(sums[e]);
        }
        step.keep_row(batch, query, Fold::max * step.scale(), Fold::log_sum(), winner, sums);
    }
};
