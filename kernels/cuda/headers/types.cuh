// Scalar types, the conversions between them, and packs of them. NVRTC brings no headers, so none is used.
#pragma once

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")
// Loops over the elements `e` of a pack.
#define EACH(count) UNROLL for (int e = 0; e < (count); ++e)

using i8 = signed char;
using i16 = short;
using i32 = int;
using i64 = long long;
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using f32 = float;
using f64 = double;
// For storage only: arithmetic is done in f32.
struct f16 {
    u16 bits;
};
struct bf16 {
    u16 bits;
};

template <class A, class B> constexpr bool is_same = false;
template <class A> constexpr bool is_same<A, A> = true;
template <class T> constexpr bool is_half = is_same<T, f16> || is_same<T, bf16>;
template <class T> constexpr bool is_float = is_same<T, f32> || is_same<T, f64>;
template <class T> constexpr bool is_signed = is_same<T, i8> || is_same<T, i16> || is_same<T, i32> || is_same<T, i64>;

template <bool FIRST, class A, class B> struct Choice {
    using Type = A;
};
template <class A, class B> struct Choice<false, A, B> {
    using Type = B;
};
template <bool FIRST, class A, class B> using Choose = typename Choice<FIRST, A, B>::Type;

// The type that one instruction moves this many bytes in.
template <int BYTES>
using Bits = Choose<BYTES == 16, uint4, Choose<BYTES == 8, u64, Choose<BYTES == 4, u32, Choose<BYTES == 2, u16, u8>>>>;

template <class T> constexpr T least(T a, T b) { return a < b ? a : b; }
template <class T> constexpr T greatest(T a, T b) { return a < b ? b : a; }

template <class To, class From> DEVICE To bit_cast(From value) {
    static_assert(sizeof(To) == sizeof(From));
    To result;
    memcpy(&result, &value, sizeof(To));
    return result;
}

template <class T> DEVICE T infinity() { return T(__int_as_float(0x7f800000)); }

// Keeps a sticky last bit, so that a second rounding gives what a single one would.
DEVICE f32 round_to_odd(f64 x) {
    const f32 truncated = __double2float_rz(x);
    return f64(truncated) == x ? truncated : __int_as_float(__float_as_int(truncated) | 1);
}

// Floats round to nearest even. On the way to an integer they truncate and saturate at 64 bits, and NaN gives 0.
// Integers wrap.
template <class To, class From> DEVICE To convert(From x) {
    if constexpr (is_same<To, From>) {
        return x;
    } else if constexpr (is_same<From, f16>) {
        f32 wide;
        asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
        return convert<To>(wide);
    } else if constexpr (is_same<From, bf16>) {
        return convert<To>(__uint_as_float(u32(x.bits) << 16));
    } else if constexpr (is_half<To>) {
        const f32 single = is_same<From, f32> || sizeof(From) <= 2 ? f32(x) : round_to_odd(f64(x));
        To result;
        if constexpr (is_same<To, f16>) asm("cvt.rn.f16.f32 %0, %1;" : "=h"(result.bits) : "f"(single));
        else asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(result.bits) : "f"(single));
        return result;
    } else if constexpr (is_float<From> && !is_float<To> && !is_same<To, bool>) {
        if (x != x) return 0;
        if (is_same<To, u64> && x >= 0) return To(is_same<From, f32> ? __float2ull_rz(x) : __double2ull_rz(x));
        return To(is_same<From, f32> ? __float2ll_rz(x) : __double2ll_rz(x));
    } else {
        return To(x);
    }
}

// Two values rounded to a 16-bit type, the first in the low half.
template <class Half> DEVICE u32 convert_pair(f32 low, f32 high) {
    u32 pair;
    if constexpr (is_same<Half, f16>) asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    else asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

// The values at N neighbouring points.
template <class T, int N> struct Pack {
    T values[N];
    DEVICE T& operator[](int e) { return values[e]; }
    DEVICE const T& operator[](int e) const { return values[e]; }
};

template <int N, class T> DEVICE Pack<T, N> splat(T value) {
    Pack<T, N> pack;
    EACH(N) pack[e] = value;
    return pack;
}

// Reads N elements as T, WIDTH at a time. The address must be aligned to WIDTH elements.
template <class T, int N, int WIDTH = N, class Stored> DEVICE Pack<T, N> load(const Stored* from) {
    constexpr int AT_ONCE = least<int>(WIDTH, 16 / sizeof(Stored));
    using Word = Bits<AT_ONCE * sizeof(Stored)>;
    Pack<T, N> pack;
    UNROLL for (int first = 0; first < N; first += AT_ONCE) {
        const auto part = bit_cast<Pack<Stored, AT_ONCE>>(*reinterpret_cast<const Word*>(from + first));
        EACH(AT_ONCE) pack[first + e] = convert<T>(part[e]);
    }
    return pack;
}

// COUNT elements of a pack from `first` on, as memory holds them.
template <class Stored, int COUNT, class T, int N> DEVICE auto encode(const Pack<T, N>& pack, int first = 0) {
    using Word = Bits<COUNT * sizeof(Stored)>;
    if constexpr (is_half<Stored> && is_same<T, f32> && COUNT > 1) {
        Pack<u32, COUNT / 2> pairs;
        EACH(COUNT / 2) pairs[e] = convert_pair<Stored>(pack[first + 2 * e], pack[first + 2 * e + 1]);
        return bit_cast<Word>(pairs);
    } else {
        Pack<Stored, COUNT> part;
        EACH(COUNT) part[e] = convert<Stored>(pack[first + e]);
        return bit_cast<Word>(part);
    }
}

// Writes a pack to global memory, WIDTH elements at a time. The address must be aligned to WIDTH elements. Where
// other threads MAY_COLLIDE with it, the stores are volatile, since PTX gives racing weak ones no meaning.
template <int WIDTH, bool MAY_COLLIDE = false, class Stored, class T, int N>
DEVICE void store(Stored* to, const Pack<T, N>& pack) {
    constexpr int AT_ONCE = least<int>(WIDTH, 16 / sizeof(Stored));
    UNROLL for (int first = 0; first < N; first += AT_ONCE) {
        auto word = encode<Stored, AT_ONCE>(pack, first);
        using Word = decltype(word);
        // In a loop, the compiler may lose track of a plain 16-byte store's alignment and split it in four.
#define STORE(OPCODE)                                                                                     \
    asm volatile(OPCODE ".global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(__cvta_generic_to_global(to + first)), \
                 "r"(word.x), "r"(word.y), "r"(word.z), "r"(word.w))
        if constexpr (sizeof(Word) < 16) *reinterpret_cast<Choose<MAY_COLLIDE, volatile Word, Word>*>(to + first) = word;
        else if constexpr (MAY_COLLIDE) STORE("st.volatile");
        else STORE("st");
#undef STORE
    }
}
