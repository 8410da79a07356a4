struct F32 {
    static constexpr u32 SIZE = 4;
    static FN float widen(u32 bits) { return __uint_as_float(bits); }
    static FN u32 narrow(float x) { return __float_as_uint(x); }
};

// A 16-bit type also has a fixed-point form: its own magnitude bits, with SHIFT more below them.
struct BF16 {
    static constexpr u32 SIZE = 2, SHIFT = 16, INFINITE = 0x7f80;
    static FN float widen(u32 bits) { return __uint_as_float(bits << 16); }
    static FN u32 to_fixed(float magnitude) { return __float_as_uint(magnitude); }
    static FN float from_fixed(u32 fixed) { return __uint_as_float(fixed); }

    static FN u32 narrow(float x) {
        const u32 bits = __float_as_uint(x);
        return x != x ? 0x7fff : (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
    }
};

struct F16 {
    static constexpr u32 SIZE = 2, SHIFT = 13, INFINITE = 0x7c00, REBIAS = 112u << 23;

    static FN float widen(u32 bits) {
        float x;
        asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(u16(bits)));
        return x;
    }

    static FN u32 narrow(float x) {
        u16 bits;
        asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
        return bits;
    }

    static FN u32 to_fixed(float magnitude) {
        return __float_as_uint(fmaxf(magnitude, fmaf(magnitude, 0.5f, 0x1p-15f))) - REBIAS;
    }

    static FN float from_fixed(u32 fixed) {
        const float x = __uint_as_float(fixed + REBIAS);
        return fminf(x, fmaf(x, 2.0f, -0x1p-14f));
    }
};

template <class T, class Float> FN Float nearest(Float x) { return T::widen(T::narrow(x)); }
