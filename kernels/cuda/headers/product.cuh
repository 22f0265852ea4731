// One warp's share of a product of two tiles, on tensor cores or with plain multiply-adds.
//
// Both kinds hold `value[i][j]`, the sum at `row(i)` and `column(j)` of the warp's ROWS x COLUMNS. The four lanes
// of a quad hold the same rows, and all the columns between them. A step takes STEP of the depth: `load` reads its
// fragments, and `add` multiplies them.
#pragma once
#include "func.cuh"
#include "tile.cuh"

// The element type of tiles, and whether they are multiplied on tensor cores, where f32 means tf32. Bytes
// are unsigned in the first operand, and signed in the second.
template <class T, bool TENSOR_CORES_> struct Math {
    using Element = T;
    using Sum = Choose<is_half<T>, f32, Choose<sizeof(T) == 1, i32, T>>;
    static constexpr bool TENSOR_CORES = TENSOR_CORES_;
};

DEVICE int own_lane() { return threadIdx.x % 32; }
DEVICE int own_quad() { return threadIdx.x % 32 / 4; }
DEVICE int lane_in_quad() { return threadIdx.x % 4; }

// Reads 16 outer positions by 32 bytes of depth, as four quarters in the order that `mma` takes them: the outer
// halves change fastest for its first operand, and the depth halves for a pair of second operands.
template <bool FIRST, class From> DEVICE Pack<u32, 4> load_words(const From& tile, int outer, int depth) {
    constexpr auto outer_half = [](int quarter) { return FIRST ? quarter % 2 : quarter / 2; };
    constexpr auto depth_half = [](int quarter) { return FIRST ? quarter / 2 : quarter % 2; };
    // For `ldmatrix`, each lane names one row of one quarter.
    const int quarter = own_lane() / 8, row = own_lane() % 8;
    const int own_outer = 8 * outer_half(quarter), own_depth = From::CHUNK * depth_half(quarter);
    Pack<u32, 4> r;
    if constexpr (From::DEPTH_MAJOR) {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                     : "r"(shared_address(tile.at(outer, depth, own_outer + row, own_depth))));
    } else if constexpr (From::SIZE == 2) {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                     : "r"(shared_address(tile.at(depth, outer, own_depth + row, own_outer))));
    } else {
        // `ldmatrix` transposes only 16-bit elements.
        EACH(4) {
            constexpr int IN_WORD = 4 / From::SIZE;
            Pack<Bits<From::SIZE>, IN_WORD> word;
            UNROLL for (int n = 0; n < IN_WORD; ++n) {
                const int at = tile.at(depth + From::CHUNK * depth_half(e), outer + 8 * outer_half(e),
                                       IN_WORD * lane_in_quad() + n, own_quad());
                word[n] = *shared_pointer<Bits<From::SIZE>>(at);
            }
            r[e] = bit_cast<u32>(word);
        }
    }
    return r;
}

// Left alone, the tensor cores would truncate.
DEVICE u32 round_to_tf32(f32 value) {
    u32 rounded;
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(value));
    return rounded;
}

// The same words, ready to be multiplied.
template <bool FIRST, class From> DEVICE Pack<u32, 4> load_fragment(const From& tile, int outer, int depth) {
    auto words = load_words<FIRST>(tile, outer, depth);
    if constexpr (From::SIZE == 4) EACH(4) words[e] = round_to_tf32(__uint_as_float(words[e]));
    return words;
}

// Adds a 16 x 8 product to the two rows and two columns of it that this lane holds.
template <class T> DEVICE void mma(f32* upper, f32* lower, const Pack<u32, 4>& a, u32 b0, u32 b1) {
#define MMA(SHAPE, TYPE)                                                                \
    asm volatile("mma.sync.aligned." SHAPE ".row.col.f32." TYPE "." TYPE                \
                 ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
                 : "+f"(upper[0]), "+f"(upper[1]), "+f"(lower[0]), "+f"(lower[1])       \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
    if constexpr (is_same<T, f16>) MMA("m16n8k16", "f16");
    else if constexpr (is_same<T, bf16>) MMA("m16n8k16", "bf16");
    else MMA("m16n8k8", "tf32");
#undef MMA
}

// The same for bytes, where `a` holds T and `b` has the other sign. The sums are exact, and wrap.
template <class T> DEVICE void mma(i32* upper, i32* lower, const Pack<u32, 4>& a, u32 b0, u32 b1) {
#define MMA(TYPES)                                                                      \
    asm volatile("mma.sync.aligned.m16n8k32.row.col.s32." TYPES                         \
                 ".s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
                 : "+r"(upper[0]), "+r"(upper[1]), "+r"(lower[0]), "+r"(lower[1])       \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
    if constexpr (is_signed<T>) MMA("s8.u8");
    else MMA("u8.s8");
#undef MMA
}

template <class A, class B, int ROWS, int COLUMNS> struct TensorProduct {
    static constexpr int STEP = 2 * A::CHUNK, OWN_ROWS = ROWS / 8, OWN_COLUMNS = COLUMNS / 4;
    using Left = Pack<Pack<u32, 4>, ROWS / 16>;
    struct Fragments {
        Left a;
        Pack<u32, 4> b[COLUMNS / 16];
    };

    typename Math<typename A::Element, true>::Sum value[OWN_ROWS][OWN_COLUMNS] = {};

    static DEVICE int row(int i) { return 8 * i + own_quad(); }
    static DEVICE int column(int j) { return j / 2 * 8 + j % 2 + 2 * lane_in_quad(); }

    static DEVICE Fragments load(const A& a, int row, const B& b, int column, int depth) {
        Fragments fragments;
        EACH(ROWS / 16) fragments.a[e] = load_fragment<true>(a, row + 16 * e, depth);
        EACH(COLUMNS / 16) fragments.b[e] = load_fragment<false>(b, column + 16 * e, depth);
        return fragments;
    }

    DEVICE void add(const Fragments& fragments) {
        EACH(COLUMNS / 16) add(fragments.a, fragments.b[e], e);
    }

    // Adds to the 16 columns from 16 * group.
    DEVICE void add(const Left& a, const Pack<u32, 4>& b, int group) {
        UNROLL for (int half = 0; half < 2; ++half) {
            const int j = 4 * group + 2 * half;
            EACH(ROWS / 16) {
                mma<typename A::Element>(&value[2 * e][j], &value[2 * e + 1][j], a[e], b[2 * half], b[2 * half + 1]);
            }
        }
    }
};

// One side of a scalar product, whose outer positions are dealt among LANES lanes, COUNT to each.
template <class From, int COUNT, int LANES> struct Strip {
    using T = typename From::Element;
    static constexpr int STEP = From::CHUNK;
    // Neighbours in memory go to one lane, which reads them at once.
    static constexpr int TOGETHER = From::DEPTH_MAJOR ? 1 : least(COUNT, STEP);

    Pack<T, STEP> along_depth[COUNT];

    static DEVICE int outer(int i, int lane) { return (i / TOGETHER * LANES + lane) * TOGETHER + i % TOGETHER; }

    DEVICE void read(const From& tile, int first, int lane, int depth) {
        UNROLL for (int i = 0; i < COUNT; i += TOGETHER) {
            if constexpr (From::DEPTH_MAJOR) {
                along_depth[i] = load<T, STEP>(shared_pointer<T>(tile.at(first + i * LANES, depth, lane, 0)));
            } else {
                UNROLL for (int d = 0; d < STEP; ++d) {
                    const int at = tile.at(depth + d, first + i * LANES, 0, lane * TOGETHER);
                    const auto neighbours = load<T, TOGETHER>(shared_pointer<T>(at));
                    EACH(TOGETHER) along_depth[i + e][d] = neighbours[e];
                }
            }
        }
    }
};

template <class A, class B, int ROWS, int COLUMNS> struct ScalarProduct {
    static constexpr int STEP = A::CHUNK, OWN_ROWS = ROWS / 8, OWN_COLUMNS = COLUMNS / 4;
    using Rows = Strip<A, OWN_ROWS, 8>;
    using Columns = Strip<B, OWN_COLUMNS, 4>;
    struct Fragments {
        Rows a;
        Columns b;
    };

    typename A::Element value[OWN_ROWS][OWN_COLUMNS] = {};

    static DEVICE int row(int i) { return Rows::outer(i, own_quad()); }
    static DEVICE int column(int j) { return Columns::outer(j, lane_in_quad()); }

    static DEVICE Fragments load(const A& a, int row, const B& b, int column, int depth) {
        Fragments fragments;
        fragments.a.read(a, row, own_quad(), depth);
        fragments.b.read(b, column, lane_in_quad(), depth);
        return fragments;
    }

    DEVICE void add(const Fragments& fragments) {
        UNROLL for (int d = 0; d < STEP; ++d) {
            UNROLL for (int i = 0; i < OWN_ROWS; ++i) {
                const auto a = fragments.a.along_depth[i][d];
                EACH(OWN_COLUMNS) value[i][e] = op::add(value[i][e], op::mul(a, fragments.b.along_depth[e][d]));
            }
        }
    }
};

template <class Math, class A, class B, int ROWS, int COLUMNS>
using WarpProduct = Choose<Math::TENSOR_CORES, TensorProduct<A, B, ROWS, COLUMNS>, ScalarProduct<A, B, ROWS, COLUMNS>>;
