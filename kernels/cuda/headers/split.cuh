// With too few queries to fill the GPU, several blocks share the keys of each, and a second launch merges them.
#pragma once
#include "index.cuh"
#include "softmax.cuh"

// What one split leaves in the workspace for one query: its maximum, its sum, and the weighted values, which are
// not yet normalised. The first two stay apart, since a maximum of the lowest f32 would swallow the sum's logarithm.
template <class S> DEVICE typename S::Math::Sum* partial_of(const S& step, int batch, int query, int split) {
    const i64 record = (i64(batch) * step.queries() + query) * step.splits + split;
    return static_cast<typename S::Math::Sum*>(step.workspace) + record * (step.width() + 2);
}

// A thread for each element of the result.
template <class S> DEVICE void merge_splits(const S& step) {
    using T = typename S::Math::Sum;
    int batch = blockIdx.x * blockDim.x + threadIdx.x;
    const int column = take_digit(batch, step.width()), query = take_digit(batch, step.queries());
    if (batch >= step.batches()) return;

    Row<T> row;
    for (int split = 0; split < step.splits; ++split)
        row.max = op::max(row.max, partial_of(step, batch, query, split)[0]);
    T weighted = 0;
    for (int split = 0; split < step.splits; ++split) {
        const T* partial = partial_of(step, batch, query, split);
        const T weight = softmax_weight(partial[0], softmax_origin(row.max), step.scale());
        row.sum += weight * partial[1];
        weighted += weight * partial[2 + column];
    }
    if (column == 0) step.keep_statistics(batch, query, row.max * step.scale(), row.log_sum());
    const auto result = splat<1>(row.template normalise<S::CLEARED>(weighted));
    const typename S::Finish shape = {};
    step.write(shape, batch, query, column, step.evaluate(shape, batch, query, column, result, result));
}
