// The two kinds of product in attention and its gradients: of two tiles, and of a warp's own results with a tile.
#pragma once
#include "product.cuh"

// Adds the product of the warp's rows of `a` with all of `b`.
template <class Math, int DEPTH, class Sums, class A, class B>
DEVICE void multiply_tiles(Sums& sums, const A& a, int first_row, const B& b) {
    // A scalar step is long enough to hide its own loads, and a whole tile of them would be slow to compile.
    constexpr int UNROLLED = Math::TENSOR_CORES ? DEPTH / Sums::STEP : 1;
#pragma unroll UNROLLED
    for (int depth = 0; depth < DEPTH; depth += Sums::STEP) sums.add(Sums::load(a, first_row, b, 0, depth));
}

// Adds the product of the warp's `weights` with `b`. In a 16-bit type they stay in registers, and otherwise they
// pass through the warp's rows of `spare`.
template <class Math, class Sums, class Weights, class Spare, class B>
DEVICE void add_weighted(Sums& sums, const Weights& weights, const Spare& spare, int first_row, const B& b) {
    using Element = typename Math::Element;
    constexpr int DEPTH = 4 * Weights::OWN_COLUMNS;
    if constexpr (is_half<Element>) {
        // Two neighbouring results of one `mma` have the layout of the first operand of the next.
        UNROLL for (int group = 0; group < DEPTH / 16; ++group) {
            typename Sums::Left left;
            UNROLL for (int m = 0; m < Sums::OWN_ROWS / 2; ++m) {
                EACH(4) {
                    const f32* pair = &weights.value[2 * m + e % 2][4 * group + e / 2 * 2];
                    left[m][e] = convert_pair<Element>(pair[0], pair[1]);
                }
            }
            EACH(Sums::OWN_COLUMNS / 4) sums.add(left, load_fragment<false>(b, 16 * e, 16 * group), e);
        }
    } else {
        UNROLL for (int i = 0; i < Weights::OWN_ROWS; ++i) {
            EACH(Weights::OWN_COLUMNS) {
                const int at = spare.at(first_row + 8 * i, 0, own_quad(), Weights::column(e));
                *shared_pointer<Element>(at) = weights.value[i][e];
            }
        }
        __syncwarp();
        multiply_tiles<Math, DEPTH>(sums, spare, first_row, b);
    }
}
