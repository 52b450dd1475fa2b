/* The loops for a narrow wire, which loops_body.h includes. table.h describes the formats.
 *
 * They work on a block of values at a time, in float32. kernels/narrow.cuh does the same on GPUs. */
#include "../table.h"

enum { AS_F32, AS_F16, AS_BF16 };
enum { LANES = VECTOR_BYTES / 4, BLOCK_VECTORS = WIRE_BLOCK / LANES, INFINITY_BITS = 0x7f800000 };
VECTOR(codes, int8_t, LANES);

typedef struct {
    f32 vectors[BLOCK_VECTORS];
} Block;

#define EACH_VECTOR _Pragma("GCC unroll 8") for (int v = 0; v < BLOCK_VECTORS; v++)

#ifdef HAS_F16C
INLINE i32 widen_codes(const char *from) { return (i32)_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i *)from)); }
INLINE void store_codes(char *to, const i32 *values) {
    const __m256i *each = (const __m256i *)values;
    const __m256i packed = _mm256_packs_epi16(_mm256_packs_epi32(each[0], each[1]), _mm256_packs_epi32(each[2], each[3]));
    _mm256_storeu_si256((__m256i *)to, _mm256_permutevar8x32_epi32(packed, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
}
#else
INLINE i32 widen_codes(const char *from) { return CONVERT(*(const codes *)from, i32); }
INLINE void store_codes(char *to, const i32 *values) { EACH_VECTOR((codes *)to)[v] = CONVERT(values[v], codes); }
#endif

INLINE Block load_block(const char *from, int type) {
    Block block;
    EACH_VECTOR block.vectors[v] = type == AS_F32   ? ((const f32 *)from)[v]
                                   : type == AS_F16 ? widen_f16(((const halves *)from)[v])
                                                    : widen_bf16(((const halves *)from)[v]);
    return block;
}

INLINE void store_block(char *to, const Block *block, int type) {
    EACH_VECTOR {
        if (type == AS_F32)
            ((f32 *)to)[v] = block->vectors[v];
        else
            ((halves *)to)[v] = type == AS_F16 ? narrow_f16(block->vectors[v]) : narrow_bf16(block->vectors[v]);
    }
}

INLINE float from_bits(uint32_t bits) {
    return (union {
               uint32_t bits;
               float value;
           }){bits}
        .value;
}
INLINE uint32_t to_bits(float value) {
    return (union {
               float value;
               uint32_t bits;
           }){value}
        .bits;
}

INLINE Block decode_int8(const char *from, uint16_t scale) {
    Block block;
    const float step = from_bits((uint32_t)(scale & 0x7fff) << 16);
    EACH_VECTOR block.vectors[v] = CONVERT(widen_codes(from + v * LANES), f32) * step;
    if (__builtin_expect(scale >> 15, 0)) EACH_VECTOR {
            const i32 code = widen_codes(from + v * LANES);
            const i32 special = SELECT(code == WIRE_NAN, (i32){} + (INFINITY_BITS | 0x400000), (code & INT32_MIN) | INFINITY_BITS);
            block.vectors[v] = SELECT((code > WIRE_LARGEST) | (code < -WIRE_LARGEST), (f32)special, block.vectors[v]);
        }
    return block;
}

INLINE int32_t largest_lane(i32 values) {
    int32_t largest = 0;
    for (int lane = 0; lane < LANES; lane++) largest = values[lane] > largest ? values[lane] : largest;
    return largest;
}

/* Returns the scale. It is rounded up, so that no value lies beyond the codes. */
INLINE uint16_t encode_int8(char *to, const Block *block) {
    i32 magnitudes[BLOCK_VECTORS], results[BLOCK_VECTORS], largest = {};
    EACH_VECTOR magnitudes[v] = (i32)block->vectors[v] & INT32_MAX, largest = SELECT(magnitudes[v] > largest, magnitudes[v], largest);
    int32_t most = largest_lane(largest);
    const bool has_special = most >= INFINITY_BITS;
    if (__builtin_expect(has_special, 0)) {
        largest = (i32){};
        EACH_VECTOR largest = SELECT((magnitudes[v] > largest) & (magnitudes[v] < INFINITY_BITS), magnitudes[v], largest);
        most = largest_lane(largest);
    }
    const uint32_t scale = (to_bits(from_bits(most) / WIRE_LARGEST) >> 16) + 1;
    /* Adding this rounds to a whole number, which then lies in the last bits. */
    const float rounder = 0x1.8p23f;
    EACH_VECTOR results[v] = (i32)(block->vectors[v] / from_bits(scale << 16) + rounder) - (int32_t)to_bits(rounder);
    if (__builtin_expect(has_special, 0)) EACH_VECTOR {
            const i32 infinite = SELECT((i32)block->vectors[v] < 0, (i32){} - (WIRE_LARGEST + 1), (i32){} + (WIRE_LARGEST + 1));
            results[v] =
                SELECT(magnitudes[v] > INFINITY_BITS, (i32){} + WIRE_NAN, SELECT(magnitudes[v] == INFINITY_BITS, infinite, results[v]));
        }
    store_codes(to, results);
    return scale | has_special << 15;
}

/* A block as it travels. With bfloat16 it has no scale. */
typedef struct {
    char data[2 * WIRE_BLOCK];
    uint16_t scale;
} NarrowBlock;

INLINE Block widen_block(const char *data, uint16_t scale, int wire) {
    return wire == WIRE_INT8 ? decode_int8(data, scale) : load_block(data, AS_BF16);
}

/* The block of values from `at` on. The last may have a `count` that is short. */
INLINE void combine_block(const NarrowReduction *narrow, int64_t at, int count, int type, int wire, bool is_mean) {
    const Reduction *r = &narrow->reduction;
    const int itemsize = type == AS_F32 ? 4 : 2, narrow_bytes = wire == WIRE_INT8 ? WIRE_BLOCK : 2 * WIRE_BLOCK;
    const int64_t group = at / WIRE_GROUP * (WIRE_GROUP + GRAIN_BYTES), scale_at = group + at % WIRE_GROUP / WIRE_BLOCK * 2;
    const int64_t data_at = wire == WIRE_INT8 ? group + GRAIN_BYTES + at % WIRE_GROUP : 2 * at;
    char padded[4 * WIRE_BLOCK];
    NarrowBlock sent = {};
    Block sum = {};
    for (int source = 0; source < r->source_count; source++) {
        const char *from = r->sources[source];
        Block term;
        if (narrow->is_narrow[source]) {
            if (wire == WIRE_INT8) memcpy(&sent.scale, from + scale_at, 2);
            if (count < WIRE_BLOCK) memset(sent.data, 0, sizeof sent.data);
            memcpy(sent.data, from + data_at, count * narrow_bytes / WIRE_BLOCK);
            term = widen_block(sent.data, sent.scale, wire);
        } else {
            from += at * itemsize;
            if (count < WIRE_BLOCK) from = memcpy(memset(padded, 0, sizeof padded), from, count * itemsize);
            term = load_block(from, type);
        }
        if (is_mean && r->source_count > 1) EACH_VECTOR term.vectors[v] *= r->weights[source];
        if (source) EACH_VECTOR term.vectors[v] += sum.vectors[v];
        sum = term;
    }
    if (r->divisor != 1) EACH_VECTOR sum.vectors[v] /= (float)r->divisor;
    if (narrow->narrows_outputs && (r->source_count > 1 || !narrow->is_narrow[0])) {
        if (wire == WIRE_INT8)
            sent.scale = encode_int8(sent.data, &sum);
        else
            store_block(sent.data, &sum, AS_BF16);
        sum = widen_block(sent.data, sent.scale, wire);
    }
    for (int target = 0; target < r->target_count; target++) {
        char *to = r->targets[target];
        if (narrow->is_narrow[r->source_count + target]) {
            if (wire == WIRE_INT8) memcpy(to + scale_at, &sent.scale, 2);
            memcpy(to + data_at, sent.data, count * narrow_bytes / WIRE_BLOCK);
        } else if (count < WIRE_BLOCK) {
            store_block(padded, &sum, type);
            memcpy(to + at * itemsize, padded, count * itemsize);
        } else {
            store_block(to + at * itemsize, &sum, type);
        }
    }
}

#define NARROW_LOOP(name, type, wire, is_mean)                                                                         \
    static TARGET void name(const NarrowReduction *narrow, int64_t items) {                                            \
        int64_t at = 0;                                                                                                \
        for (; at + WIRE_BLOCK <= items; at += WIRE_BLOCK) combine_block(narrow, at, WIRE_BLOCK, type, wire, is_mean); \
        if (at < items) combine_block(narrow, at, items - at, type, wire, is_mean);                                    \
    }

NARROW_LOOP(f32_sum_bf16, AS_F32, WIRE_BF16, false)
NARROW_LOOP(f32_sum_int8, AS_F32, WIRE_INT8, false)
NARROW_LOOP(f16_sum_int8, AS_F16, WIRE_INT8, false)
NARROW_LOOP(f16_mean_int8, AS_F16, WIRE_INT8, true)
NARROW_LOOP(bf16_sum_int8, AS_BF16, WIRE_INT8, false)
NARROW_LOOP(bf16_mean_int8, AS_BF16, WIRE_INT8, true)

#define NARROW_ENTRY(name) {#name, (Loop)(void (*)(void))name}
#define NARROW_ENTRIES                                                                                               \
    NARROW_ENTRY(f32_sum_bf16), NARROW_ENTRY(f32_sum_int8), NARROW_ENTRY(f16_sum_int8), NARROW_ENTRY(f16_mean_int8), \
        NARROW_ENTRY(bf16_sum_int8), NARROW_ENTRY(bf16_mean_int8)
