// ---- Storage formats. Each encodes exactly as the CPU back end does.

{% include "floats.cuh" %}

struct Encoded {
    u32 main, extra;
};

template <class T> struct Plain {
    static constexpr u32 MAIN = T::SIZE, EXTRA = 0, PER_ENTRY = 1;
    static constexpr bool GROUPED = false;
    static FN float decode(Encoded x) { return T::widen(x.main); }
    static FN Encoded encode(float x, u32) { return {T::narrow(x), 0}; }
};

// The nearest 16-bit value and a signed remainder of BYTES bytes. What those cannot hold is
// rounded stochastically, so with no remainder this is a stochastically rounded 16-bit value.
template <class T, u32 BYTES> struct Split {
    static constexpr u32 MAIN = 2, EXTRA = BYTES, PER_ENTRY = 1;
    static constexpr u32 BITS = BYTES == 2 ? T::SHIFT : 8 * BYTES, LOST = T::SHIFT - BITS;
    static constexpr int HALF = (1 << BITS) / 2, MOST = BYTES ? HALF - 1 : 0;
    static constexpr bool GROUPED = false;

    static FN float decode(Encoded x) {
        if (BYTES == 0) return T::widen(x.main);
        const u32 magnitude = x.main & 0x7fff;
        const int remainder = BYTES == 2 ? int(short(x.extra)) : int((signed char)x.extra);
        const float joined = T::from_fixed(max(int(magnitude << T::SHIFT) + remainder * (1 << LOST), 0));
        const float nearest = T::widen(x.main);
        return magnitude >= T::INFINITE ? nearest : copysignf(joined, nearest);
    }

    static FN Encoded encode(float x, u32 noise) {
        const u32 sign = (__float_as_uint(x) >> 16) & 0x8000;
        const u32 rounded = (T::to_fixed(fabsf(x)) + (noise & ((1u << LOST) - 1))) >> LOST;
        const u32 down = BYTES == 1 && (rounded & 0xff) == 0x80 ? (noise >> 23) & 1 : 0;  // a tie goes either way
        const u32 kept = min(rounded - down, ((T::INFINITE - 1) << BITS) + MOST);
        const u32 nearest = (kept + HALF) >> BITS;
        const int remainder = max(int(kept - (nearest << BITS)), -MOST);
        // Compared as a float: on the same test of the bits, NVRTC 13.0 never finishes optimising.
        const bool finite = fabsf(x) <= 0x1.fffffep127f;
        return {finite ? sign | nearest : T::narrow(x), finite ? u32(remainder) : 0};
    }
};

// Codes of the square root, with a bf16 scale for each GROUP.
template <bool SIGNED, u32 BITS> struct Root {
    static constexpr u32 MAIN = 1, EXTRA = 2, PER_ENTRY = 8 / BITS, BIAS = SIGNED << (BITS - 1);
    static constexpr bool GROUPED = true, DITHERED = BITS == 4;
    static constexpr float MOST = (1 << (BITS - SIGNED)) - 1, ROUNDER = 0x1.8p23f;
    static FN float size(float x) { return SIGNED ? fabsf(x) : x > 0.0f ? x : 0.0f; }

    // From the bits of the group's largest size. The least scale is 2^-54, and the largest 2^64.
    static FN u32 scale(u32 size) {
        return min((__float_as_uint(sqrtf(__uint_as_float(max(size, 0x09800000u)))) + 0xffff) >> 16, 0x5f80u);
    }

    static FN float per_unit(u32 scale) { return MOST / BF16::widen(scale); }

    static FN float decode(Encoded x) {
        const float code = __uint_as_float(0x4b400000u | (x.main ^ BIAS)) - (ROUNDER + BIAS);
        const float root = BF16::widen(x.extra) * (1.0f / MOST) * code;
        return root * fabsf(root);
    }

    static FN u32 encode(float x, float per_unit, u32 noise) {
        const float square = size(x) * (per_unit * per_unit);
        const float below = (sqrtf(fmaxf(square, 0.25f)) - 0.5f + ROUNDER) - ROUNDER;
        const bool up = fraction(noise) * fmaf(below, 2.0f, 1.0f) < fmaf(below, -below, square);
        const float held = fminf(fmaxf(up ? below + 1.0f : below, !SIGNED && x > 0.0f ? 1.0f : 0.0f), MOST);
        return __float_as_uint((SIGNED ? copysignf(held, x) : held) + ROUNDER);
    }
};

// E4M3, or E4M4 without a sign, with a power of two as the scale of each GROUP. It needs no fp8 hardware.
template <bool SIGNED> struct Float8 {
    static constexpr u32 MAIN = 1, EXTRA = 2, PER_ENTRY = 1;
    static constexpr u32 SHIFT = 19 + SIGNED, MOST = SIGNED ? 0x7e : 0xff, REBIAS = 120u << 23;
    static constexpr bool GROUPED = true, DITHERED = true;
    static FN float size(float x) { return Root<SIGNED, 8>::size(x); }

    // The least scale is 2^-126, and the largest 2^119.
    static FN u32 scale(u32 size) { return (min(max((size + (~(MOST << SHIFT) & 0x7fffff)) >> 23, 9u), 254u) - 8) << 7; }
    static FN float per_unit(u32 scale) { return BF16::widen((254 << 7) - scale); }

    static FN float decode(Encoded x) {
        const float mapped = __uint_as_float(((SIGNED ? x.main & 0x7f : x.main) << SHIFT) + REBIAS);
        const float size = fminf(mapped, fmaf(mapped, 2.0f, -0x1p-6f)) * BF16::widen(x.extra);
        return SIGNED ? __uint_as_float(__float_as_uint(size) | (x.main & 0x80) << 24) : size;
    }

    static FN u32 encode(float x, float per_unit, u32 noise) {
        const float scaled = size(x) * per_unit;
        const u32 fixed = __float_as_uint(fmaxf(scaled, fmaf(scaled, 0.5f, 0x1p-7f))) - REBIAS;
        const u32 held = min((fixed + (noise >> (24 - SHIFT))) >> SHIFT, MOST);
        return SIGNED ? held | ((__float_as_uint(x) >> 24) & 0x80) : max(held, u32(x > 0.0f));
    }
};

// Four entries of N bytes, as they lie in memory. Data that the step is done with is STREAMED past the caches.
template <u32 N, u32 PER_ENTRY = 1> struct Pack {
    u32 words[N ? N : 1] = {};

    FN u32 get(u32 e) const { return N == 4 ? words[e] : N == 0 ? 0 : (words[e * N / 4] >> (e * N % 4 * 8)) & mask(); }
    FN void set(u32 e, u32 x) { words[e * N / 4] |= (x & mask()) << (e * N % 4 * 8); }
    static FN u32 mask() { return u32((1ull << 8 * N) - 1); }

    template <bool STREAMED, class T> static FN T read(u64 address, u32 i) {
        return STREAMED ? __ldcs(&at<T>(address, i)) : __ldcg(&at<T>(address, i));
    }

    template <bool STREAMED, class T> static FN void write(u64 address, u32 i, T x) {
        STREAMED ? __stcs(&at<T>(address, i), x) : __stcg(&at<T>(address, i), x);
    }

    template <bool WHOLE, bool STREAMED> FN void load(u64 address, u32 n) {
        if constexpr (WHOLE && N == 4) {
            const uint4 x = read<STREAMED, uint4>(address, 0);
            words[0] = x.x, words[1] = x.y, words[2] = x.z, words[3] = x.w;
        } else if constexpr (WHOLE && N == 2) {
            const uint2 x = read<STREAMED, uint2>(address, 0);
            words[0] = x.x, words[1] = x.y;
        } else if constexpr (WHOLE && N == 1) {
            words[0] = read<STREAMED, u32>(address, 0);
        } else if constexpr (N > 0) {
            #pragma unroll
            for (u32 e = 0; e < 4; ++e) {
                if (e < n) set(e, N == 4 ? at<u32>(address, e) : N == 2 ? at<u16>(address, e) : at<u8>(address, e));
            }
        }
    }

    template <bool WHOLE, bool STREAMED> FN void store(u64 address, u32 n) const {
        if constexpr (WHOLE && N == 4) {
            write<STREAMED>(address, 0, uint4{words[0], words[1], words[2], words[3]});
        } else if constexpr (WHOLE && N == 2) {
            write<STREAMED>(address, 0, uint2{words[0], words[1]});
        } else if constexpr (WHOLE && N == 1) {
            write<STREAMED>(address, 0, words[0]);
        } else if constexpr (N > 0) {
            #pragma unroll
            for (u32 e = 0; e < 4; ++e) {
                if (e < n && N == 4) at<u32>(address, e) = get(e);
                if (e < n && N == 2) at<u16>(address, e) = get(e);
                if (e < n && N == 1) at<u8>(address, e) = get(e);
            }
        }
    }
};

// Four codes in two bytes.
template <> struct Pack<1, 2> {
    u32 word = 0;

    FN u32 get(u32 e) const { return (word >> 4 * e) & 0xf; }
    FN void set(u32 e, u32 x) { word |= (x & 0xf) << 4 * e; }

    template <bool WHOLE, bool STREAMED> FN void load(u64 address, u32 n) {
        if constexpr (WHOLE) word = Pack<1>::read<STREAMED, u16>(address, 0);
        else word = at<u8>(address, 0) | (n > 2 ? at<u8>(address, 1) << 8 : 0);
    }

    template <bool WHOLE, bool STREAMED> FN void store(u64 address, u32 n) const {
        if constexpr (WHOLE) return Pack<1>::write<STREAMED>(address, 0, u16(word));
        at<u8>(address, 0) = word;
        if (n > 2) at<u8>(address, 1) = word >> 8;
    }
};

// Four elements of an array, not yet decoded.
template <class F> struct Packed {
    Pack<F::MAIN, F::PER_ENTRY> main;
    Pack<F::GROUPED ? 0 : F::EXTRA> extra;
    FN float operator[](u32 e) const { return F::decode({main.get(e), F::GROUPED ? extra.words[0] : extra.get(e)}); }
};

// A piece's part of an array.
template <class F, bool STREAMED> struct Stream {
    const u64 main, extra;

    FN Stream(const Piece& piece, u32 array)
        : main(piece.pointer(array, 0) + first_entry(piece) * F::MAIN),
          extra(F::EXTRA ? piece.pointer(array, 1) + (F::GROUPED ? piece.group : piece.start) * F::EXTRA : 0) {}

    // Where two elements share an entry, a row of odd length ends in half of one.
    static FN u64 first_entry(const Piece& piece) {
        const bool is_padded = F::PER_ENTRY > 1 && piece.record.segment % 2;
        return (piece.start + (is_padded ? piece.index / piece.record.pieces_per_segment : 0)) / F::PER_ENTRY;
    }

    FN bool aligned() const { return main % (4 * F::MAIN / F::PER_ENTRY) == 0 && (F::GROUPED || (extra & (4 * F::EXTRA - 1)) == 0); }

    template <bool WHOLE> FN void load(Packed<F>& x, u32 i, u32 n) const {
        x.main.template load<WHOLE, STREAMED>(main + i / F::PER_ENTRY * F::MAIN, n);
        x.extra.template load<WHOLE, STREAMED>(extra + i * F::EXTRA, n);
        if (F::GROUPED) x.extra.words[0] = at<u16>(extra, i / GROUP);
    }

    // GROUP / 4 neighbouring lanes hold a group, and all of them must call this, even with no element.
    template <bool WHOLE> FN void store(const float (&values)[4], u32 i, u32 n, u32 key, u32 first) const {
        Packed<F> x;
        if constexpr (F::GROUPED) {
            u32 size = 0;
            for (u32 e = 0; e < 4; ++e) size = max(size, e < n ? __float_as_uint(F::size(values[e])) : 0);
            for (u32 distance = GROUP / 8; distance > 0; distance /= 2) size = max(size, __shfl_xor_sync(lanes_of(GROUP / 4), size, distance));
            const u32 bits = F::scale(size);
            const float per_unit = F::per_unit(bits);
            if (n == 0) return;
            for (u32 e = 0; e < 4; ++e) {
                x.main.set(e, F::encode(values[e], per_unit, F::DITHERED ? dither(key, first + i + e) : noise(key, first + i + e)));
            }
            if (i % GROUP == 0) at<u16>(extra, i / GROUP) = bits;
        } else {
            if (n == 0) return;
            for (u32 e = 0; e < 4; ++e) {
                const Encoded encoded = F::encode(values[e], noise(key, first + i + e));
                x.main.set(e, encoded.main);
                x.extra.set(e, encoded.extra);
            }
        }
        x.main.template store<WHOLE, STREAMED>(main + i / F::PER_ENTRY * F::MAIN, n);
        x.extra.template store<WHOLE, STREAMED>(extra + i * F::EXTRA, n);
    }
};
