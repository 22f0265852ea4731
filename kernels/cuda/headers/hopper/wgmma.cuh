// A warpgroup's asynchronous products of 16-bit tiles, and the layout in which TMA leaves those.
//
// An instruction names each of its sums, so the generator writes the shapes that a step needs:
//   wgmma<A_TRANSPOSED, B_TRANSPOSED>(sums, descriptor, descriptor, accumulate)
//   wgmma<B_TRANSPOSED>(sums, fragment, descriptor, accumulate)
#pragma once
#include "hopper/pipeline.cuh"
#include "product.cuh"

// How generated code describes an operand that has a tensor map. A box is one panel of the operand's tile, and
// the step starts its copy with `copy(Operand, to, barrier, batch, row, column)`.
template <bool DEPTH_MAJOR_> struct Mapped {
    static constexpr bool DEPTH_MAJOR = DEPTH_MAJOR_;
};

// OUTER x DEPTH elements, as for `Tile`. Its rows are cut into panels of 128 bytes, each under the 128-byte swizzle.
template <int OUTER, int DEPTH_, bool DEPTH_MAJOR_> struct Panels {
    static constexpr bool DEPTH_MAJOR = DEPTH_MAJOR_;
    static constexpr int DEPTH = DEPTH_, WIDE = 64;
    static constexpr int ROWS = DEPTH_MAJOR ? OUTER : DEPTH, COLUMNS = DEPTH_MAJOR ? DEPTH : OUTER;
    static constexpr int COUNT = (COLUMNS + WIDE - 1) / WIDE, PANEL_BYTES = ROWS * 128, BYTES = COUNT * PANEL_BYTES;
    static_assert(ROWS % 8 == 0 && DEPTH % 16 == 0 && (DEPTH_MAJOR || OUTER % WIDE == 0));

    // A multiple of 1,024, the period of the swizzle.
    int start;

    template <class Step, class From>
    DEVICE void fill(const Step& step, From from, Barrier barrier, int batch, int outer, int depth) const {
        static_assert(From::DEPTH_MAJOR == DEPTH_MAJOR);
        const int row = DEPTH_MAJOR ? outer : depth, column = DEPTH_MAJOR ? depth : outer;
        EACH(COUNT) {
            step.copy(from, shared_address(start + e * PANEL_BYTES), barrier.address, batch, row, column + e * WIDE);
        }
    }

    // The same bytes, for a product that sums over their other side.
    DEVICE auto transposed() const { return Panels<COUNT * WIDE, OUTER, false>{start}; }

    // The matrix descriptor of 16 of the depth, from a multiple of 64 on the outer side. Its fields count 16 bytes:
    // the start, the step from panel to panel where one instruction crosses them, and the step over 8 rows.
    DEVICE u64 descriptor(int outer, int depth) const {
        constexpr u64 SWIZZLE_128 = 1ull << 62, EIGHT_ROWS = u64(1024 / 16) << 32;
        constexpr u32 NEXT_PANEL = (DEPTH_MAJOR ? 1 : PANEL_BYTES / 16) << 16;
        const u32 corner = shared_address(start + outer * (DEPTH_MAJOR ? 128 : PANEL_BYTES / WIDE));
        const u32 deeper = DEPTH_MAJOR ? depth / WIDE * PANEL_BYTES + depth % WIDE * 2 : depth * 128;
        return SWIZZLE_128 | EIGHT_ROWS | (corner / 16 % (1 << 14) + (NEXT_PANEL + deeper / 16));
    }
};

// Orders earlier writes to registers before the products that follow.
DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits until at most PENDING of the latest groups are unfinished.
template <int PENDING> DEVICE void await_products() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// 64 x DEPTH elements in a warpgroup's registers, as the first operand of a product.
template <int DEPTH> struct Fragments {
    Pack<u32, 4> of_step[DEPTH / 16];

    DEVICE void pin() {
        UNROLL for (int step = 0; step < DEPTH / 16; ++step) {
            EACH(4) asm volatile("" : "+r"(of_step[step][e])::"memory");
        }
    }
};

// 64 x COLUMNS sums. Each warp has 16 of the rows, dealt among its lanes as in `TensorProduct`.
template <class S, int COLUMNS_> struct GroupSums {
    static constexpr int COLUMNS = COLUMNS_, OWN_COLUMNS = COLUMNS / 4;

    f32 value[2][OWN_COLUMNS];

    // For sums that a loop carries, though its first product overwrites them. If they start undefined, assemblers
    // before CUDA 12.9 define them among the products in flight, and then make each `wgmma` wait for the one before.
    static DEVICE GroupSums zeros() { return {}; }

    static DEVICE int row(int i) { return threadIdx.x % GROUP_THREADS / 32 * 16 + 8 * i + own_quad(); }
    static DEVICE int column(int j) { return j / 2 * 8 + j % 2 + 2 * lane_in_quad(); }

    // Calls `visit(sum, i, j)` on each of the lane's sums.
    template <class Visit> DEVICE void each(Visit visit) {
        EACH(2 * OWN_COLUMNS) visit(value[e % 2][e / 2], e % 2, e / 2);
    }

    // The compiler does not know that products are asynchronous. This keeps its own uses of the sums on their side of
    // a neighbouring `begin_products` or `await_products`.
    DEVICE void pin() {
        each([](f32& sum, int, int) { asm volatile("" : "+f"(sum)::"memory"); });
    }

    // Starts the product of `b` with the rows of `a` from `first_row`.
    template <class A, class B> DEVICE void multiply(const A& a, int first_row, const B& b, bool accumulate) {
        EACH(A::DEPTH / 16) {
            S::template wgmma<!A::DEPTH_MAJOR, !B::DEPTH_MAJOR>(value, a.descriptor(first_row, 16 * e),
                                                                b.descriptor(0, 16 * e), accumulate || e > 0);
        }
    }

    template <int DEPTH, class B> DEVICE void multiply(const Fragments<DEPTH>& a, const B& b, bool accumulate) {
        EACH(DEPTH / 16) {
            S::template wgmma<!B::DEPTH_MAJOR>(value, a.of_step[e], b.descriptor(0, 16 * e), accumulate || e > 0);
        }
    }

    // The sums of 16 neighbouring columns lie in the lanes that one step of a first operand does.
    DEVICE void round_into(Fragments<COLUMNS>& fragments) const {
        UNROLL for (int step = 0; step < COLUMNS / 16; ++step) {
            EACH(4) {
                const f32* pair = &value[e % 2][4 * step + e / 2 * 2];
                fragments.of_step[step][e] = convert_pair<typename S::Math::Element>(pair[0], pair[1]);
            }
        }
    }
};
