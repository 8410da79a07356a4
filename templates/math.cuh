// ---- Arithmetic, as the compiler's IR defines it.

template <class T> FN T smaller(T a, T b) { return b < a ? b : a; }
template <class T> FN T larger(T a, T b) { return a < b ? b : a; }

// Whether a factor lies beyond the range in which a float keeps its precision.
FN bool is_wide(double factor) { return fabs(factor) > 0x1p127 || (fabs(factor) < 0x1p-126 && factor != 0); }

// A coarser value that elements are multiplied by. A wide one is applied in two parts, the first a power of two.
template <bool NARROW> struct Factor {
    float shift = 1, rest;

    FN explicit Factor(double factor) : rest(factor) {
        if (!NARROW && is_wide(factor)) {
            const bool large = fabs(factor) > 1;
            shift = large ? 0x1p127f : 0x1p-126f, rest = factor * (large ? 0x1p-127 : 0x1p126);
        }
    }

    FN float shifted(float x) const { return NARROW ? x : x * shift; }
};

template <bool NARROW> FN float operator*(float x, Factor<NARROW> by) { return by.shifted(x) * by.rest; }
template <bool NARROW> FN float fma(float x, Factor<NARROW> by, float addend) { return fmaf(by.shifted(x), by.rest, addend); }

// Unlike cos, cospi needs no table and no stack.
FN float cosine(float x) { return cospif(x * 0.31830988618379067f); }
FN double cosine(double x) { return cospi(x / 3.141592653589793); }

FN u32 scramble(u32 x) {
    x = (x ^ (x >> 16)) * 0x7feb352du;
    x = (x ^ (x >> 15)) * 0x846ca68bu;
    return x ^ (x >> 16);
}

FN double mix(double key, double value) { return scramble((scramble(u32(key)) + 0x9e3779b9u) ^ u32(value)); }
FN u32 noise(u32 key, u32 index) { return scramble(index * 0x9e3779b9u ^ key) >> 8; }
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
