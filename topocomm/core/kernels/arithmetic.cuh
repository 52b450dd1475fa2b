// The types, and the ways to combine them. They give the same bits as src/loops_body.h.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef signed char i8;
typedef short i16;
typedef int i32;
typedef long long i64;
typedef float f32;
typedef double f64;
struct f16 { u16 bits; };
struct bf16 { u16 bits; };
template <class T> struct Complex { T re, im; };
typedef Complex<f32> c64;
typedef Complex<f64> c128;

// The kernels are compiled with -ftz=true. Inline PTX keeps subnormals and is never fused, so the bits are the host's.
#define ROUNDED(name, instruction)                                                                   \
    __device__ inline f32 name(f32 a, f32 b) {                                                       \
        asm(instruction ".rn.f32 %0, %1, %2;" : "=f"(a) : "f"(a), "f"(b));                           \
        return a;                                                                                    \
    }                                                                                                \
    __device__ inline f64 name(f64 a, f64 b) {                                                       \
        asm(instruction ".rn.f64 %0, %1, %2;" : "=d"(a) : "d"(a), "d"(b));                           \
        return a;                                                                                    \
    }
ROUNDED(add, "add")
ROUNDED(subtract, "sub")
ROUNDED(multiply, "mul")
ROUNDED(divide, "div")

template <class T> __device__ inline T add(T a, T b) { return a + b; }
template <class T> __device__ inline T multiply(T a, T b) { return (u64)a * b; }
template <class T> __device__ inline T divide(T a, T) { return a; }  // Integers are never averaged.
template <class T> __device__ inline Complex<T> multiply(Complex<T> a, Complex<T> b) {
    return {subtract(multiply(a.re, b.re), multiply(a.im, b.im)), add(multiply(a.re, b.im), multiply(a.im, b.re))};
}

template <class T> __device__ inline bool less(T a, T b) { return a < b; }
__device__ inline bool less(f32 a, f32 b) {
    u32 mask;
    asm("{ .reg .pred p; setp.lt.f32 p, %1, %2; selp.u32 %0, 1, 0, p; }" : "=r"(mask) : "f"(a), "f"(b));
    return mask;
}

__device__ inline f64 to_double(f32 value) {
    f64 wide;
    asm("cvt.f64.f32 %0, %1;" : "=d"(wide) : "f"(value));
    return wide;
}

// Truncates, and sets the last bit if anything was lost. Narrowing that again equals one rounding from the double.
__device__ inline f32 round_to_odd(f64 value) {
    f32 truncated;
    asm("cvt.rz.f32.f64 %0, %1;" : "=f"(truncated) : "d"(value));
    return __uint_as_float(__float_as_uint(truncated) | (to_double(truncated) != value));
}

template <class T> __device__ inline T widen(T value) { return value; }
__device__ inline f32 widen(bf16 value) { return __uint_as_float((u32)value.bits << 16); }
__device__ inline f32 widen(f16 value) {
    f32 wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
    return wide;
}

template <class T> __device__ inline void narrow(T &to, T value) { to = value; }
__device__ inline void narrow(f16 &to, f32 value) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(to.bits) : "f"(value)); }
__device__ inline void narrow(bf16 &to, f32 value) {
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(to.bits) : "f"(value));
#else
    u32 bits = __float_as_uint(value);
    to.bits = value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#endif
}

// Each way to combine: `term` makes a source ready, `next` takes it in, and `finish` readies the result for storing.
struct Plain {
    template <class T> __device__ static T term(T x, f32) { return x; }
    template <class T> __device__ static T finish(T a, u32) { return a; }
};
struct op_sum : Plain {
    template <class T> __device__ static T next(T a, T x) { return add(a, x); }
    template <class T> __device__ static T finish(T a, u32 divisor) { return divisor == 1 ? a : divide(a, (T)divisor); }
};
struct op_prod : Plain {
    template <class T> __device__ static T next(T a, T x) { return multiply(a, x); }
};
struct op_min : Plain {  // A NaN on either side wins, as in NumPy.
    template <class T> __device__ static T next(T a, T x) { return less(x, a) || x != x ? x : a; }
};
struct op_max : Plain {
    template <class T> __device__ static T next(T a, T x) { return less(a, x) || x != x ? x : a; }
};
struct op_mean : op_sum {
    __device__ static f32 term(f32 x, f32 weight) { return multiply(x, weight); }
};
struct op_exact_mean : op_sum {
    __device__ static f64 term(f32 x, f32) { return to_double(x); }
    __device__ static f32 finish(f64 a, u32 divisor) { return round_to_odd(divide(a, (f64)divisor)); }
};
