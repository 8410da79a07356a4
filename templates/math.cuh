// ---- Arithmetic, as the compiler's IR defines it.

template <class T> FN T smaller(T a, T b) { return b < a ? b : a; }
template <class T> FN T larger(T a, T b) { return a < b ? b : a; }

// Element loops test doubles by their bits, because most GPUs are slow to compare or convert them.
FN u64 size_bits(double x) { return u64(__double_as_longlong(x)) << 1; }
FN bool is_true(double x) { return size_bits(x) != 0; }

// Whether a factor is above 2^127, or below 2^-126 and not 0, so that a float cannot hold it in full.
FN bool is_wide(double factor) {
    return size_bits(factor) > (1023ull + 127) << 53 || size_bits(factor) - 1 < ((1023ull - 126) << 53) - 1;
}

// A coarser value that elements are multiplied by. A wide one is applied in two parts, the first a power of two.
// To save registers, that power is kept as two bits of a word that 16 factors share.
template <bool NARROW> struct Factor {
    u32& shifts;
    const u32 up, down;
    float rest;

    FN Factor(double factor, u32* words, u32 n) : shifts(words[n / 16]), up(1u << n % 16 * 2), down(2 * up), rest(factor) {
        if (!NARROW && is_wide(factor)) {
            const bool large = fabs(factor) > 1;
            shifts |= large ? up : down, rest = factor * (large ? 0x1p-127 : 0x1p126);
        }
    }

    FN float shifted(float x) const {
        if (NARROW) return x;
        asm volatile("" : "+r"(shifts));  // or each power would be worked out before the loop, in a register
        return shifts & up ? x * 0x1p127f : shifts & down ? x * 0x1p-126f : x;
    }
};

template <bool NARROW> FN float operator*(float x, Factor<NARROW> by) { return by.shifted(x) * by.rest; }
template <bool NARROW> FN float fma(float x, Factor<NARROW> by, float addend) { return fmaf(by.shifted(x), by.rest, addend); }

FN float scaled(float x, double factor) {
    u32 shifts = 0;
    return x * Factor<false>(factor, &shifts, 0);
}

// The digits of 1 / pi in base 2^53, as many as the largest double needs.
static __device__ const double OVER_PI[21] = {
    0xa2f9836e4e441, 0xa53f84eafa3ea, 0xd377036d8a566, 0x9e21c820ff28b, 0x3abdebbc561b7, 0x48dc74849ba5c,
    0x1924bba82746, 0x90e7f0ef58e58, 0x129a73ee88235f, 0xa5d768909d338, 0x1c09ad17df904e, 0xc8eb1cc1a99cf,
    0x149c845f8bbdf9, 0x50763ff12fffb, 0x1816603fbcbc46, 0x5ad05368fb69b, 0x7ecf27cb09b74, 0x1e8c7ecd3cbfd4,
    0xb5d49eeb1faf9, 0xf8bd9e839cfbc, 0xa5292ea6bfb5f,
};

// x / pi modulo 2. Each product and remainder is exact, so a large x loses nothing.
FN double half_turns(double x) {
    const auto wrapped = [](double turns) { return turns - 2 * rint(turns / 2); };
    double turns = 0;
    #pragma unroll 1
    for (u32 k = 0; k < 21 && !(fabs(x) < 0x1p-60); ++k) {
        x *= 0x1p-53;
        const double high = x * OVER_PI[k];
        turns = wrapped(turns + wrapped(high) + wrapped(fma(x, OVER_PI[k], -high)));
    }
    return turns;
}

// Unlike cos, cospi needs no stack.
FN float cosine(float x) { return cospif(float(half_turns(x))); }
FN double cosine(double x) { return cospi(half_turns(x)); }

FN u32 scramble(u32 x) {
    x = (x ^ (x >> 16)) * 0x7feb352du;
    x = (x ^ (x >> 15)) * 0x846ca68bu;
    return x ^ (x >> 16);
}

FN double mix(double key, double value) { return scramble((scramble(u32(key)) + 0x9e3779b9u) ^ u32(value)); }
FN u32 noise(u32 key, u32 index) { return scramble(index * 0x9e3779b9u ^ key) >> 8; }
FN u32 dither(u32 key, u32 index) { return (index * 0x9e3779b9u + key) >> 8; }
FN float fraction(u32 noise) { return float(noise) * 0x1p-24f; }
FN double from_bits(double bits) { return __uint_as_float(u32(bits)); }

// A reduction takes one thread's elements in f32, and merges everything above that in f64.
// The sum may overflow, so it is also taken scaled down.
struct Sum {
    float sum = 0, huge = 0;
    FN void take(float x) { sum += x, huge = fmaf(x, 0x1p-40f, huge); }
    FN double value() const { return fabsf(sum) <= 0x1.fffffep127f ? sum : huge * 0x1p40; }
    static FN double step(double result, double x) { return result + x; }
    static FN double merge(double a, double b) { return a + b; }
};

// The squares of fp16 values always fit in f32.
struct NarrowSquares : Sum {
    FN void take(float x) { sum = fmaf(x, x, sum); }
    FN double value() const { return sum; }
};

// Other squares may not, so they are also summed scaled down and scaled up (Blue, 1978).
struct SumSquares : Sum {
    float tiny = 0;

    FN void take(float x) {
        const float down = x * 0x1p-80f, up = x * 0x1p84f;
        sum = fmaf(x, x, sum);
        huge = fmaf(down, down, huge);
        tiny = fmaf(up, up, tiny);
    }

    FN double value() const { return sum > 0x1p120f ? huge * 0x1p160 : sum < 0x1p-60f ? tiny * 0x1p-168 : sum; }
    static FN double step(double result, double x) { return result + x * x; }
};

// Magnitudes are ordered as their bits are, and NaN comes after infinity.
struct AbsMax {
    u32 bits = 0;
    FN void take(float x) { bits = max(bits, __float_as_uint(x) & 0x7fffffffu); }
    FN double value() const { return __uint_as_float(bits); }
    static FN double step(double result, double x) { return merge(result, x); }

    static FN double merge(double a, double b) {
        const long long magnitude = 0x7fffffffffffffff;
        return __longlong_as_double(max(__double_as_longlong(a) & magnitude, __double_as_longlong(b) & magnitude));
    }
};
