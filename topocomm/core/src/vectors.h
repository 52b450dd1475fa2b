/* Vectors of VECTOR_BYTES, and conversions between them and the 16-bit floats. All round to nearest, ties to even. */
#include <stdint.h>

#define INLINE static inline __attribute__((always_inline)) TARGET
#define VECTOR(name, scalar, bytes) typedef scalar name __attribute__((vector_size(bytes), aligned(1), may_alias))

VECTOR(u8, uint8_t, VECTOR_BYTES);
VECTOR(u16, uint16_t, VECTOR_BYTES);
VECTOR(u32, uint32_t, VECTOR_BYTES);
VECTOR(u64, uint64_t, VECTOR_BYTES);
VECTOR(i8, int8_t, VECTOR_BYTES);
VECTOR(i16, int16_t, VECTOR_BYTES);
VECTOR(i32, int32_t, VECTOR_BYTES);
VECTOR(i64, int64_t, VECTOR_BYTES);
VECTOR(f32, float, VECTOR_BYTES);
VECTOR(f64, double, VECTOR_BYTES);
/* These two have as many lanes as f32. */
VECTOR(halves, uint16_t, VECTOR_BYTES / 2);
VECTOR(doubles, double, VECTOR_BYTES * 2);

#define CONVERT __builtin_convertvector
#define SELECT(mask, yes, no) ((__typeof__(yes))(((u8)(mask) & (u8)(yes)) | (~(u8)(mask) & (u8)(no))))

INLINE f32 widen_bf16(halves value) { return (f32)(CONVERT(value, u32) << 16); }

/* The upper half of each lane is the result. A NaN survives this only if its lower half is zero. */
INLINE u32 round_bits_to_bf16(u32 bits) { return bits + 0x7fff + (bits >> 16 & 1); }

INLINE u32 round_to_bf16(f32 value) { return SELECT(value != value, (u32)value | 0x400000, round_bits_to_bf16((u32)value)); }

INLINE halves narrow_bf16(f32 value) { return CONVERT(round_to_bf16(value) >> 16, halves); }

/* A whole vector of bfloat16, two to a lane. Widening the even and the odd ones apart takes no shuffle. */
typedef struct {
    f32 even, odd;
} Pairs;

INLINE f32 even_bf16(u32 pairs) { return (f32)(pairs << 16); }
INLINE f32 odd_bf16(u32 pairs) { return (f32)(pairs & 0xffff0000); }

/* For results of arithmetic on bfloat16, whose NaNs are an operand's or the default one, and so need no care. */
INLINE u32 narrow_pairs(Pairs values) {
    return round_bits_to_bf16((u32)values.even) >> 16 | (round_bits_to_bf16((u32)values.odd) & 0xffff0000);
}

#ifdef HAS_F16C
INLINE f32 widen_f16(halves value) { return (f32)_mm256_cvtph_ps((__m128i)value); }
INLINE halves narrow_f16(f32 value) { return (halves)_mm256_cvtps_ph((__m256)value, _MM_FROUND_TO_NEAREST_INT); }
#else
INLINE f32 widen_f16(halves value) {
    u32 bits = CONVERT(value, u32);
    u32 magnitude = (bits & 0x7fff) << 13;
    /* Multiplying moves the exponent's bias from 15 to 127, and normalises subnormals on the way. */
    u32 finite = (u32)((f32)magnitude * 0x1p112f);
    return (f32)((bits & 0x8000) << 16 | SELECT((i32)magnitude >= 0x7c00 << 13, magnitude | 0x7f800000, finite));
}

INLINE halves narrow_f16(f32 value) {
    u32 magnitude = (u32)value & 0x7fffffff;
    u32 result = (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
    /* Next to 0.5, the last bit of a float is worth that of a subnormal half, so adding does the rounding. */
    u32 subnormal = (u32)((f32)magnitude + 0.5f) - 0x3f000000;
    result = SELECT((i32)magnitude < 113 << 23, subnormal, result);
    result = SELECT((i32)magnitude >= 143 << 23, 0x7c00 | ((u32)(value != value) & 0x200), result);
    return CONVERT(((u32)value >> 16 & 0x8000) | result, halves);
}
#endif

/* Truncates, and sets the last bit if anything was lost. Narrowing that again equals one rounding from the double. */
INLINE f32 round_to_odd(const doubles *value) {
    f32 nearest = CONVERT(*value, f32);
    doubles error = CONVERT(nearest, doubles) - *value;
    u32 above = (u32)CONVERT(error > 0, i32), below = (u32)CONVERT(error < 0, i32);
    u32 overshot = SELECT(nearest < 0, below, above);
    return (f32)(((u32)nearest + overshot) | ((above | below) & 1));
}
