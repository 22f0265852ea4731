// Weights that stay packed. Their codes, scales and zero points are copied to shared memory as they are, and are
// decoded in registers, on their way into a product: a weight is (code - zero point) * scale.
#pragma once
#include "product.cuh"

// Stands for the zero points of a symmetric encoding.
struct Middle : Operand<u8, false, 1> {};

template <class From, class T, int OUTER, int DEPTH> struct EncodedTile;

// How generated code describes an encoded operand. Each part is an operand of its own. The depth of the codes counts
// bytes, and that of the others counts groups: runs of GROUP weights along the depth, which share their scale.
template <int BITS_, int GROUP_, class Codes_, class Scales_, class Zeros_> struct Encoded {
    static constexpr int BITS = BITS_, GROUP = GROUP_;
    using Codes = Codes_;
    using Scales = Scales_;
    using Zeros = Zeros_;
    using Stored = u8;
    template <class T, int OUTER, int DEPTH> using Tiled = EncodedTile<Encoded, T, OUTER, DEPTH>;
    template <class T> static constexpr bool COPIES_ASYNC = false;
};

// OUTER x DEPTH weights that are read as T. `Encoded::tile_bytes` in encoded.rs must agree on their bytes.
template <class From, class T, int OUTER, int DEPTH> struct EncodedTile {
    static constexpr int BITS = From::BITS, GROUP = From::GROUP;
    static constexpr bool IS_SYMMETRIC = is_same<typename From::Zeros, Middle>;
    using Element = T;
    using Zero = typename From::Zeros::Stored;
    using Codes = Tile<u8, OUTER, DEPTH * BITS / 8, true>;
    using Scales = Tile<typename From::Scales::Stored, OUTER, DEPTH / GROUP, false>;
    using Zeros = Tile<Zero, OUTER, DEPTH / GROUP, false>;
    static constexpr int BYTES = Codes::BYTES + Scales::BYTES + (IS_SYMMETRIC ? 0 : Zeros::BYTES);

    int start;

    DEVICE Codes codes() const { return {start}; }
    DEVICE Scales scales() const { return {start + Codes::BYTES}; }
    DEVICE Zeros zeros() const { return {start + Codes::BYTES + Scales::BYTES}; }

    // As in `Tile::at`, a position comes in a constant part and the thread's own.
    DEVICE f32 scale(int outer, int own_outer, u32 depth) const {
        const int at = scales().at(0, outer, depth / GROUP, own_outer);
        return convert<f32>(*shared_pointer<typename Scales::Element>(at));
    }

    DEVICE Zero zero(int outer, int own_outer, u32 depth) const {
        if constexpr (IS_SYMMETRIC) return 1 << (BITS - 1);
        else return *shared_pointer<Zero>(zeros().at(0, outer, depth / GROUP, own_outer));
    }

    // The first COUNT codes of a word, less their zero point. A code in the mantissa of a suitable power of two reads
    // as the sum of the two, which is much quicker than a conversion.
    template <int COUNT> static DEVICE Pack<f32, COUNT> levels(u32 word, Zero zero) {
        Pack<f32, COUNT> levels;
        EACH(COUNT) {
            const int place = e * BITS % 16;
            const u32 power = (150 - place) << 23;
            const f32 sum = __uint_as_float(and_or(word >> (e * BITS - place), ((1 << BITS) - 1) << place, power));
            if constexpr (is_same<Zero, u8>) levels[e] = op::sub(sum, __uint_as_float(power | u32(zero) << place));
            else levels[e] = op::sub(op::sub(sum, __uint_as_float(power)), zero);
        }
        return levels;
    }

    // The same for eight 4-bit codes, two at a time in a 16-bit type, where they are exact. Word `e` of the result has
    // codes `e` and `e + 4`.
    template <class Half> static DEVICE Pack<u32, 4> paired_levels(u32 word, u8 zero) {
        constexpr u32 POWERS = is_same<Half, f16> ? 0x64006400 : 0x43004300;
        constexpr u32 ONES = is_same<Half, f16> ? 0x3c003c00 : 0x3f803f80;
        // sm_80 cannot subtract in bf16. A zero point past 127 would not fit, but nor does it fit 4 bits.
        const u32 negated = (POWERS | 0x80008000) + zero * 0x00010001;
        Pack<u32, 4> pairs;
        EACH(4) {
            const u32 sums = and_or(word >> 4 * e, 0x000f000f, POWERS);
#define FMA(TYPE) asm("fma.rn." TYPE " %0, %1, %2, %3;" : "=r"(pairs[e]) : "r"(sums), "r"(ONES), "r"(negated))
            if constexpr (is_same<Half, f16>) FMA("f16x2");
            else FMA("bf16x2");
#undef FMA
        }
        return pairs;
    }

    // COUNT neighbouring weights, which start at a multiple of COUNT. `depth + own_depth` is in the group of `depth`.
    template <int COUNT> DEVICE Pack<f32, COUNT> weights(int outer, int own_outer, int depth, u32 own_depth) const {
        constexpr int READ = greatest(COUNT * BITS / 8, 1);
        u32 word = *shared_pointer<Bits<READ>>(codes().at(outer, depth * BITS / 8, own_outer, own_depth * BITS / 8));
        if constexpr (COUNT * BITS < 8) word >>= own_depth * BITS % 8;
        auto weights = levels<COUNT>(word, zero(outer, own_outer, depth));
        const f32 factor = scale(outer, own_outer, depth);
        EACH(COUNT) weights[e] *= factor;
        return weights;
    }

    // `word & mask | bits`, which the compiler would leave as two instructions, since one can hold only one constant.
    static DEVICE u32 and_or(u32 word, u32 mask, u32 bits) {
        asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(word) : "r"(mask), "r"(bits));
        return word;
    }
};

// A tile can be filled from any operand that is encoded like its own.
template <int THREADS, class From, class Step, class Own, class T, int OUTER, int DEPTH>
DEVICE void fill(const EncodedTile<Own, T, OUTER, DEPTH>& tile, const Step& step, From, int batch, int outer,
                 int depth) {
    const int group = quotient(depth, From::GROUP);
    fill<THREADS>(tile.codes(), step, typename From::Codes{}, batch, outer, quotient(depth, 8 / From::BITS));
    fill<THREADS>(tile.scales(), step, typename From::Scales{}, batch, outer, group);
    if constexpr (!is_same<typename From::Zeros, Middle>) {
        fill<THREADS>(tile.zeros(), step, typename From::Zeros{}, batch, outer, group);
    }
}

// A pair of second operands for `mma`. Each weight is worked out in f32, and so is rounded only once.
template <bool FIRST, class From, class T, int OUTER, int DEPTH>
DEVICE Pack<u32, 4> load_fragment(const EncodedTile<From, T, OUTER, DEPTH>& tile, int outer, int depth) {
    static_assert(!FIRST);
    constexpr int IN_WORD = 4 / sizeof(T);
    Pack<u32, 4> words;
    EACH(4) {
        const int own_depth = (e % 2 * 4 + lane_in_quad()) * IN_WORD;
        const auto weights = tile.template weights<IN_WORD>(outer + e / 2 * 8, own_quad(), depth, own_depth);
        if constexpr (is_half<T>) words[e] = convert_pair<T>(weights[0], weights[1]);
        else words[e] = round_to_tf32(weights[0]);
    }
    return words;
}

template <class From, int OUTER, int DEPTH, int COUNT, int LANES>
struct Strip<EncodedTile<From, f32, OUTER, DEPTH>, COUNT, LANES> {
    Pack<f32, 4> along_depth[COUNT];

    static DEVICE int outer(int i, int lane) { return i * LANES + lane; }

    DEVICE void read(const EncodedTile<From, f32, OUTER, DEPTH>& tile, int first, int lane, int depth) {
        EACH(COUNT) along_depth[e] = tile.template weights<4>(first + e * LANES, lane, depth, 0);
    }
};
