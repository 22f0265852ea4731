// The gradients of those operands of a score that are smaller than the scores.
//
// The step gives:
//   TOTALS                                  how many are sums along the streamed side, as a bias from a vector has
//   DIAGONALS                               how many are tables that are indexed by query - key
//   reduce(batch, query, key, product, dS)  a term for each of those, in that order; it adds to any other table itself
//   keep_totals(batch, own, totals), add_to_diagonal(n, batch, query, key, sum)
#pragma once
#include "fold.cuh"
#include "product.cuh"

// A warp's sums along the diagonals of one tile, which take a twelfth of the atomic additions that its points would.
//
// The tile is a grid of 8 x 8 squares. In each of them a lane has the same row and the same two columns, so it first
// adds up the squares along each diagonal of that grid.
template <class T, class Scores, int COUNT> struct Diagonals {
    static constexpr int ACROSS = Scores::OWN_COLUMNS / 2, SQUARES = Scores::OWN_ROWS + ACROSS - 1;

    // The first and the last stay 0.
    T sums[greatest(COUNT, 1)][SQUARES + 2][2] = {};

    DEVICE void add(int n, int i, int j, T term) { sums[n][i - j / 2 + ACROSS][j % 2] += term; }

    // Each column is turned by its own position, which leaves a whole diagonal in one quad.
    template <class S> DEVICE void flush(const S& step, int batch, int first_query, int first_key) const {
        UNROLL for (int n = 0; n < COUNT; ++n) {
            UNROLL for (int square = 0; square <= SQUARES; ++square) {
                T sum = 0;
                EACH(2) {
                    const int column = Scores::column(e);
                    const T given = own_quad() >= column ? sums[n][square][e] : sums[n][square + 1][e];
                    sum += __shfl_sync(WHOLE_WARP, given, (own_lane() + 4 * column) % 32);
                }
                sum = across_lanes(sum, 4, Sum());
                // A diagonal that lies past an end has no address, and no terms either.
                const int query = first_query + 8 * (square - ACROSS) + own_quad();
                if (lane_in_quad() == 0 && sum != 0) step.add_to_diagonal(n, batch, query, first_key, sum);
            }
        }
    }
};
