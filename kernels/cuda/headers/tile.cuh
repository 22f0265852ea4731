// Tiles of a product's operands in shared memory, and the copies that fill them.
#pragma once
#include "index.cuh"

// Aligned to the period of Hopper's widest swizzle.
extern __shared__ __align__(1024) char shared_memory[];

// The address that `cp.async` and `ldmatrix` take.
DEVICE u32 shared_address(int offset) { return u32(__cvta_generic_to_shared(shared_memory)) + offset; }

template <class T> DEVICE T* shared_pointer(int offset) { return reinterpret_cast<T*>(shared_memory + offset); }

// OUTER x DEPTH elements, where the depth is what the product sums over. A row of memory runs along the depth if
// DEPTH_MAJOR, and else along the outer side.
//
// A row's 16-byte chunks are permuted, so that the same chunk of 8 neighbouring rows covers all 32 banks. A tile that
// TURNS is also read with its sides exchanged.
template <class T, int OUTER, int DEPTH, bool DEPTH_MAJOR_, bool TURNS = false> struct Tile {
    using Element = T;
    using Turned = Tile<T, DEPTH, OUTER, !DEPTH_MAJOR_, TURNS>;
    static constexpr bool DEPTH_MAJOR = DEPTH_MAJOR_;
    static constexpr int ROWS = DEPTH_MAJOR ? OUTER : DEPTH, COLUMNS = DEPTH_MAJOR ? DEPTH : OUTER;
    static constexpr int SIZE = sizeof(T), CHUNK = 16 / SIZE, ROW_BYTES = COLUMNS * SIZE, BYTES = ROWS * ROW_BYTES;
    // Chunks move within aligned spans of this many bytes. Rows that are no multiple of 128 bytes start in
    // different banks already, and need less.
    static constexpr int SPAN = least(ROW_BYTES & -ROW_BYTES, 128);
    static_assert(SPAN >= 16);

    int start;

    DEVICE Turned turned() const {
        static_assert(TURNS);
        return {start};
    }

    static DEVICE int swizzle(u32 row) {
        // tf32 fragments take two chunks from each of 4 rows.
        if constexpr (SIZE == 4 && TURNS && SPAN >= 32) return row % 4 / (128 / SPAN) * 32 + row / 4 % 2 * 16;
        else if constexpr (SIZE == 4 && !DEPTH_MAJOR && SPAN >= 32) return row % 4 / (128 / SPAN) * 32;
        else return row % 8 / (128 / SPAN) * 16;
    }

    // The byte offset of an element. Its position comes in two parts, one that unrolling makes constant and one
    // that is the thread's own, so that most of the sum folds into an instruction's immediate.
    DEVICE int at(int row, int column, int own_row, int own_column) const {
        const int bytes = column * SIZE;
        const int moved = ((bytes & (SPAN - 1)) + own_column * SIZE) ^ swizzle((row & 7) + own_row);
        return start + (own_row * ROW_BYTES + moved) + (row * ROW_BYTES + (bytes & -SPAN));
    }
};

// Copies BYTES, or writes as many zeros without touching `from`.
template <int BYTES> DEVICE void copy_async(u32 to, const void* from, bool valid) {
    const u64 global = __cvta_generic_to_global(from);
    const int read = valid ? BYTES : 0;
    if constexpr (BYTES == 16) {
        asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(global), "r"(read));
    } else {
        asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(to), "l"(global), "n"(BYTES), "r"(read));
    }
}

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;"); }

// A barrier among the THREADS that fill a tile, which are one warp or else the whole block.
template <int THREADS> DEVICE void synchronise() { THREADS == 32 ? __syncwarp() : __syncthreads(); }

// Waits until at most PENDING of the latest groups are unfinished, in every one of those threads.
template <int PENDING, int THREADS = 0> DEVICE void await_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
    synchronise<THREADS>();
}

// How generated code describes an operand. RUN neighbours along a tile's row are contiguous and aligned in
// memory, and are all present or all absent. The step has two functions for it:
//
//   const Stored* address(Operand, batch, outer, depth)
//   bool present(Operand, batch, outer, depth)          false past an extent, and in padding
template <class Stored_, bool DEPTH_MAJOR_, int RUN_> struct Operand {
    using Stored = Stored_;
    static constexpr bool DEPTH_MAJOR = DEPTH_MAJOR_;
    static constexpr int RUN = RUN_;
    template <class T, int OUTER, int DEPTH> using Tiled = Tile<T, OUTER, DEPTH, DEPTH_MAJOR>;
    // A byte's sign matters only to the instruction that multiplies it.
    template <class T>
    static constexpr bool COPIES_ASYNC = (is_same<Stored, T> || sizeof(T) == 1) && RUN * sizeof(T) >= 4;
};

// Starts to fill a tile from (outer, depth) onwards, with zeros where the operand is absent. What `cp.async`
// cannot move is loaded, converted and stored at once.
template <int THREADS, class From, class Step, class To>
DEVICE void fill(const To& tile, const Step& step, From from, int batch, int outer, int depth) {
    using T = typename To::Element;
    constexpr int RUN = From::RUN, RUNS = To::COLUMNS / RUN;
    // Threads form a grid that tiles a row exactly, so that each keeps to the same columns.
    constexpr int ACROSS = least(RUNS & -RUNS, THREADS), DOWN = THREADS / ACROSS;
    constexpr int SWEEPS = RUNS / ACROSS, COPIES = SWEEPS * ((To::ROWS + DOWN - 1) / DOWN);
    // Unrolled, a thread keeps an address in registers for each copy.
    constexpr int UNROLLED = COPIES <= 8 || (RUN == To::CHUNK && COPIES <= 16) ? COPIES : 4;
    const u32 thread = THREADS == 32 ? threadIdx.x % 32 : threadIdx.x;
    const int own_row = thread / ACROSS, own_column = thread % ACROSS * RUN;
#pragma unroll UNROLLED
    for (int copy = 0; copy < COPIES; ++copy) {
        const int row = copy / SWEEPS * DOWN, column = copy % SWEEPS * ACROSS * RUN;
        const int down = row + own_row, across = column + own_column;
        const int o = outer + (To::DEPTH_MAJOR ? down : across), d = depth + (To::DEPTH_MAJOR ? across : down);
        const auto* source = step.address(from, batch, o, d);
        const bool present = step.present(from, batch, o, d);
        const int target = tile.at(row, column, own_row, own_column);
        if (To::ROWS % DOWN != 0 && down >= To::ROWS) break;
        if constexpr (From::template COPIES_ASYNC<T>) {
            copy_async<RUN * sizeof(T)>(shared_address(target), source, present);
        } else {
            using Held = Choose<is_half<T> && is_same<typename From::Stored, f32>, f32, T>;
            const auto run = present ? load<Held, RUN>(source) : splat<RUN>(Held{});
            *shared_pointer<Bits<RUN * sizeof(T)>>(target) = encode<T, RUN>(run);
        }
    }
}
