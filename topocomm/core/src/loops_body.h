/* The loops for one instruction set. The file that includes this defines VECTOR_BYTES, TARGET and LOOP_TABLE. */
#include <string.h>

#include "loops.h"
#include "streaming.h"
#include "vectors.h"
/* It needs the vectors. */
#include "narrow_body.h"

enum { UNROLL = 4, BURST_BYTES = 256, CLAIM_BYTES = 768 };

INLINE void fetch_ahead(const Reduction *r, size_t at, size_t bytes) {
    for (int source = 0; source < r->source_count; source++) {
        const char *place = r->sources[source] + at;
        if (!(r->reused >> source & 1)) {
            for (int line = 0; line < BURST_BYTES; line += LINE_BYTES) __builtin_prefetch(place + PREFETCH_BYTES + line);
        } else if (at + CLAIM_BYTES < bytes) {
            /* Fetched for writing, a line changes hands once. Fetched for reading, it is asked for again by the store. */
            for (int line = 0; line < BURST_BYTES; line += LINE_BYTES) __builtin_prefetch(place + CLAIM_BYTES + line, 1);
        }
    }
}

INLINE void copy_burst(const Reduction *r, size_t at) {
    enum { VECTORS = BURST_BYTES / VECTOR_BYTES };
    const u8 *from = (const u8 *)(r->sources[0] + at);
    u8 values[VECTORS];
    _Pragma("GCC unroll 16") for (int v = 0; v < VECTORS; v++) values[v] = from[v];
    for (int target = 0; target < r->target_count; target++) {
        u8 *to = (u8 *)(r->targets[target] + at);
        if (to != from) _Pragma("GCC unroll 16") for (int v = 0; v < VECTORS; v++) to[v] = values[v];
    }
}

/* A copy of a reduction of this shape, which the compiler can keep in registers. */
#define FIXED(r, source_count, target_count)                                                                                               \
    (&(const Reduction){(char *[]){r->targets[0], r->targets[target_count - 1]},                                                           \
                        (const char *[]){r->sources[0], r->sources[source_count - 1]}, r->weights, source_count, target_count, r->divisor, \
                        r->reused})

INLINE void copy_bursts(const Reduction *r, size_t bytes) {
    for (size_t at = 0; at < bytes; at += BURST_BYTES) {
        if (bytes > PREFETCH_BYTES) fetch_ahead(r, at, bytes);
        copy_burst(r, at);
    }
}

static TARGET __attribute__((noinline)) void copy_alone(const Reduction *r, size_t bytes) {
    /* Measured: from here on the C library's string copy is faster, most of all to lines that another core has.
     * But on AMD's Zen it crawls if the target lies just after the source within a page. */
    if (r->target_count == 1 && bytes >= 8192 && (uintptr_t)(r->targets[0] - r->sources[0]) % 4096 - 1 >= 255 &&
        r->targets[0] != r->sources[0])
        return (void)memcpy(r->targets[0], r->sources[0], bytes);
    const size_t in_bursts = bytes - bytes % BURST_BYTES;
    r->target_count == 1 ? copy_bursts(FIXED(r, 1, 1), in_bursts) : copy_bursts(r, in_bursts);
    if (in_bursts < bytes) copy_from(r, in_bursts, bytes);
}

/* A loop that reads `Stored` vectors and combines them, left to right, in an `Accumulator`. FIRST and NEXT see the
 * accumulator as `a`, the source as `x` and its weight as `w`; FINISH sees `a` and `divisor`. */
#define LOOP(name, Stored, Accumulator, FIRST, NEXT, FINISH)                                                                       \
    INLINE void name##_block(const Reduction *r, size_t at, const int vectors) {                                                   \
        Accumulator sums[UNROLL];                                                                                                  \
        const int divisor __attribute__((unused)) = r->divisor;                                                                    \
        float w __attribute__((unused)) = r->weights[0];                                                                           \
        _Pragma("GCC unroll 4") for (int v = 0; v < vectors; v++) {                                                                \
            Stored x = ((const Stored *)(r->sources[0] + at))[v];                                                                  \
            sums[v] = FIRST;                                                                                                       \
        }                                                                                                                          \
        for (int source = 1; source < r->source_count; source++) {                                                                 \
            w = r->weights[source];                                                                                                \
            _Pragma("GCC unroll 4") for (int v = 0; v < vectors; v++) {                                                            \
                Accumulator a = sums[v];                                                                                           \
                Stored x = ((const Stored *)(r->sources[source] + at))[v];                                                         \
                sums[v] = NEXT;                                                                                                    \
            }                                                                                                                      \
        }                                                                                                                          \
        Stored results[UNROLL];                                                                                                    \
        _Pragma("GCC unroll 4") for (int v = 0; v < vectors; v++) {                                                                \
            Accumulator a = sums[v];                                                                                               \
            results[v] = FINISH;                                                                                                   \
        }                                                                                                                          \
        for (int target = 0; target < r->target_count; target++) {                                                                 \
            Stored *to = (Stored *)(r->targets[target] + at);                                                                      \
            if (vectors == UNROLL && r->streams)                                                                                   \
                stream_aligned((char *)to, (const char *)results, sizeof results);                                                 \
            else                                                                                                                   \
                _Pragma("GCC unroll 4") for (int v = 0; v < vectors; v++) to[v] = results[v];                                      \
        }                                                                                                                          \
    }                                                                                                                              \
    INLINE void name##_burst(const Reduction *r, size_t at) {                                                                      \
        for (size_t part = 0; part < BURST_BYTES; part += UNROLL * sizeof(Stored)) name##_block(r, at + part, UNROLL);             \
    }                                                                                                                              \
    static TARGET void name(const Reduction *reductions, int count, size_t bytes) {                                                \
        if (count == 1 && reductions->source_count == 1) return copy_alone(reductions, bytes);                                     \
        const bool is_long = bytes > PREFETCH_BYTES;                                                                               \
        const bool is_pair = count == 1 && reductions->source_count == 2 && reductions->target_count == 1 && !reductions->streams; \
        const size_t in_bursts = is_long || is_pair ? bytes - bytes % BURST_BYTES : 0;                                             \
        if (is_pair) {                                                                                                             \
            const Reduction *pair = FIXED(reductions, 2, 1);                                                                       \
            for (size_t at = 0; at < in_bursts; at += BURST_BYTES) {                                                               \
                if (is_long) fetch_ahead(pair, at, in_bursts);                                                                     \
                name##_burst(pair, at);                                                                                            \
            }                                                                                                                      \
        }                                                                                                                          \
        for (size_t at = 0; !is_pair && at < in_bursts; at += BURST_BYTES)                                                         \
            for (const Reduction *r = reductions; r < reductions + count; r++) {                                                   \
                fetch_ahead(r, at, in_bursts);                                                                                     \
                r->source_count == 1 ? copy_burst(r, at) : name##_burst(r, at);                                                    \
            }                                                                                                                      \
        for (int i = 0; i < count && in_bursts < bytes; i++) {                                                                     \
            const Reduction r = reductions[i]; /* A copy, which stores cannot alias. */                                            \
            size_t at = in_bursts;                                                                                                 \
            if (r.source_count == 1) {                                                                                             \
                copy_from(&reductions[i], at, bytes);                                                                              \
                continue;                                                                                                          \
            }                                                                                                                      \
            for (; at + UNROLL * sizeof(Stored) <= bytes; at += UNROLL * sizeof(Stored)) name##_block(&r, at, UNROLL);             \
            for (; at + sizeof(Stored) <= bytes; at += sizeof(Stored)) name##_block(&r, at, 1);                                    \
            if (at < bytes) run_padded(name, &r, at, bytes - at, sizeof(Stored));                                                  \
        }                                                                                                                          \
    }

/* Runs the last few elements through the same vector code, by way of padded copies. */
static void run_padded(Loop loop, const Reduction *reduction, size_t at, size_t bytes, size_t padded_bytes) {
    char padded[reduction->source_count][VECTOR_BYTES];
    const char *sources[reduction->source_count];
    for (int source = 0; source < reduction->source_count; source++) {
        memset(padded[source], 0, VECTOR_BYTES);
        sources[source] = memcpy(padded[source], reduction->sources[source] + at, bytes);
    }
    Reduction tail = *reduction;
    tail.sources = sources, tail.streams = false;
    tail.targets = (char *[]){padded[0]};
    tail.target_count = 1;
    loop(&tail, 1, padded_bytes);
    for (int target = 0; target < reduction->target_count; target++) memcpy(reduction->targets[target] + at, padded[0], bytes);
}

/* A NaN on either side wins, as in NumPy. */
#define LESSER(a, b) SELECT(((b) < (a)) | ((b) != (b)), b, a)
#define GREATER(a, b) SELECT(((b) > (a)) | ((b) != (b)), b, a)

#define ORDERED(T)                          \
    LOOP(T##_min, T, T, x, LESSER(a, x), a) \
    LOOP(T##_max, T, T, x, GREATER(a, x), a)

/* Signed sums and products wrap to the same bits as unsigned ones. */
#define INTEGER(bits)                                  \
    LOOP(u##bits##_sum, u##bits, u##bits, x, a + x, a) \
    LOOP(u##bits##_prod, u##bits, u##bits, x, a *x, a) \
    ORDERED(u##bits)                                   \
    ORDERED(i##bits)

#define REAL(T, scalar)                                                        \
    LOOP(T##_sum, T, T, x, a + x, divisor == 1 ? a : (T)(a / (scalar)divisor)) \
    LOOP(T##_prod, T, T, x, a *x, a)                                           \
    ORDERED(T)

#define HALF(T)                                                                                               \
    LOOP(T##_prod, halves, f32, widen_##T(x), a *widen_##T(x), narrow_##T(a))                                 \
    LOOP(T##_min, halves, f32, widen_##T(x), LESSER(a, widen_##T(x)), narrow_##T(a))                          \
    LOOP(T##_max, halves, f32, widen_##T(x), GREATER(a, widen_##T(x)), narrow_##T(a))                         \
    LOOP(T##_exact_mean, halves, doubles, CONVERT(widen_##T(x), doubles), a + CONVERT(widen_##T(x), doubles), \
         (a /= (double)divisor, narrow_##T(round_to_odd(&a))))

#define COMPLEX(T, scalar)                              \
    typedef struct __attribute__((packed, may_alias)) { \
        scalar re, im;                                  \
    } T;                                                \
    LOOP(T##_prod, T, T, x, ((T){a.re * x.re - a.im * x.im, a.re * x.im + a.im * x.re}), a)

INTEGER(8)
INTEGER(16)
INTEGER(32)
INTEGER(64)
REAL(f32, float)
REAL(f64, double)
HALF(f16)
HALF(bf16)
LOOP(f16_sum, halves, f32, widen_f16(x), a + widen_f16(x), narrow_f16(a))
LOOP(f16_mean, halves, f32, widen_f16(x) * w, a + widen_f16(x) * w, narrow_f16(a))
LOOP(bf16_sum, u32, Pairs, ((Pairs){even_bf16(x), odd_bf16(x)}), ((Pairs){a.even + even_bf16(x), a.odd + odd_bf16(x)}), narrow_pairs(a))
LOOP(bf16_mean, u32, Pairs, ((Pairs){even_bf16(x) * w, odd_bf16(x) * w}), ((Pairs){a.even + even_bf16(x) * w, a.odd + odd_bf16(x) * w}),
     narrow_pairs(a))
COMPLEX(c64, float)
COMPLEX(c128, double)

#define ENTRY(name) {#name, name}
#define ORDERED_ENTRIES(T) ENTRY(T##_min), ENTRY(T##_max)
#define ENTRIES(T) ENTRY(T##_sum), ENTRY(T##_prod), ORDERED_ENTRIES(T)
#define HALF_ENTRIES(T) ENTRIES(T), ENTRY(T##_mean), ENTRY(T##_exact_mean)

const NamedLoop LOOP_TABLE[] = {
    ENTRIES(u8),          ENTRIES(u16),         ENTRIES(u32),   ENTRIES(u64), ORDERED_ENTRIES(i8), ORDERED_ENTRIES(i16),
    ORDERED_ENTRIES(i32), ORDERED_ENTRIES(i64), ENTRIES(f32),   ENTRIES(f64), HALF_ENTRIES(f16),   HALF_ENTRIES(bf16),
    ENTRY(c64_prod),      ENTRY(c128_prod),     NARROW_ENTRIES, {NULL, NULL},
};
