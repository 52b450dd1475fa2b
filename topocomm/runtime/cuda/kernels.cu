// The kernels of the copy engine. Compiled with ITEM_BYTES, SCALAR and COMBINE defined; needs no headers.
//
// Kernels find the caller's arrays through a block in device memory, so one graph serves any arrays of one size.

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

// ---- Parameters, as kernels.py writes them ----

constexpr int MAX_AXES = 32, MAX_SOURCES = 64;

struct Array {
    char *address;  // Null for an output that is not wanted.
    i64 first;      // The element at which the current window starts.
    i64 axes;       // 0 if the elements are adjacent and in order.
    struct { i64 extent, stride; } axis[MAX_AXES];
};

struct Block { Array arrays[2]; };  // A rank's input and output.

// An operand is an offset into the rank's arena, or one of these plus 0 for its input and 1 for its output.
constexpr u32 IN_BLOCK = 0xfffffffe;

struct Step {
    const Block *block;
    char *arena;
    i64 first, count;  // The chunk's elements, within the window.
    u32 target, source_count, divisor, padding;
    u32 sources[MAX_SOURCES];
    f32 weights[MAX_SOURCES];
};

// ---- Arithmetic ----

// CuPy compiles with -ftz=true. Inline PTX keeps subnormals and is never fused, so the bits are the host's.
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
__device__ inline void narrow(bf16 &to, f32 value) {  // The instruction for this needs sm_80.
    u32 bits = __float_as_uint(value);
    to.bits = value != value ? bits >> 16 | 0x40 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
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

// ---- Memory: every thread moves 16 bytes at a time ----

template <int BYTES> struct Unsigned;
template <> struct Unsigned<1> { typedef u8 type; };
template <> struct Unsigned<2> { typedef u16 type; };
template <> struct Unsigned<4> { typedef u32 type; };
template <> struct Unsigned<8> { typedef u64 type; };
template <> struct Unsigned<16> { typedef Complex<u64> type; };
typedef Unsigned<ITEM_BYTES>::type Item;

constexpr int ITEMS = 16 / ITEM_BYTES, SCALARS = 16 / sizeof(SCALAR);

union Packet {
    uint4 whole;
    Item items[ITEMS];
    SCALAR scalars[SCALARS];
};

__device__ __noinline__ Item *item_at(const Array *array, i64 position) {
    if (array->axes == 0) return (Item *)array->address + position;
    char *address = array->address;
    for (int axis = array->axes - 1; axis > 0; axis--) {
        address += position % array->axis[axis].extent * array->axis[axis].stride;
        position /= array->axis[axis].extent;
    }
    return (Item *)(address + position * array->axis[0].stride);
}

// One chunk of one of the caller's arrays.
struct Span {
    const Array *array;
    i64 first, count;
    uint4 *packets;
    i64 whole_packets;  // The rest go item by item: the tail, or everything if the array is strided or unaligned.

    __device__ Span(const Step &step, int which) : array(&step.block->arrays[which]), count(step.count) {
        first = array->first + step.first;
        packets = (uint4 *)(array->address + first * ITEM_BYTES);
        whole_packets = array->axes == 0 && (u64)packets % 16 == 0 ? count / ITEMS : 0;
    }

    __device__ Packet load(i64 index) const {
        Packet packet = {};
        if (index < whole_packets) return {packets[index]};
#pragma unroll
        for (int i = 0; i < ITEMS; i++)
            if (index * ITEMS + i < count) packet.items[i] = *item_at(array, first + index * ITEMS + i);
        return packet;
    }

    __device__ void store(i64 index, Packet packet) const {
        if (index < whole_packets) {
            packets[index] = packet.whole;
            return;
        }
#pragma unroll
        for (int i = 0; i < ITEMS; i++)
            if (index * ITEMS + i < count) *item_at(array, first + index * ITEMS + i) = packet.items[i];
    }
};

// Steps read the input or scratch, and write the output or scratch. Slots are padded, so they have no tail.
struct Operands {
    char *arena;
    Span input, output;

    __device__ Operands(const Step &step) : arena(step.arena), input(step, 0), output(step, 1) {}

    __device__ Packet load(u32 operand, i64 index) const {
        if (operand >= IN_BLOCK) return input.load(index);
        return {((const uint4 *)(arena + operand))[index]};
    }

    __device__ void store(u32 operand, i64 index, Packet packet) const {
        if (operand >= IN_BLOCK)
            output.store(index, packet);
        else
            ((uint4 *)(arena + operand))[index] = packet.whole;
    }
};

#define FOR_EACH_PACKET(index, step)                                                               \
    for (i64 index = (i64)blockIdx.x * blockDim.x + threadIdx.x; index * ITEMS < step.count;       \
         index += (i64)gridDim.x * blockDim.x)

// ---- Kernels ----

extern "C" __global__ void reduce(const Step step) {
    const Operands operands(step);
    if (step.target >= IN_BLOCK && !operands.output.array->address) return;
    FOR_EACH_PACKET(index, step) {
        Packet packet = operands.load(step.sources[0], index);
        decltype(COMBINE::term(widen(SCALAR()), 0)) totals[SCALARS];
#pragma unroll
        for (int i = 0; i < SCALARS; i++) totals[i] = COMBINE::term(widen(packet.scalars[i]), step.weights[0]);
#pragma unroll 1
        for (u32 source = 1; source < step.source_count; source++) {
            packet = operands.load(step.sources[source], index);
#pragma unroll
            for (int i = 0; i < SCALARS; i++)
                totals[i] = COMBINE::next(totals[i], COMBINE::term(widen(packet.scalars[i]), step.weights[source]));
        }
#pragma unroll
        for (int i = 0; i < SCALARS; i++) narrow(packet.scalars[i], COMBINE::finish(totals[i], step.divisor));
        operands.store(step.target, index, packet);
    }
}

extern "C" __global__ void move(const Step step) {
    const Operands operands(step);
    if (step.target >= IN_BLOCK && !operands.output.array->address) return;
    FOR_EACH_PACKET(index, step) operands.store(step.target, index, operands.load(step.sources[0], index));
}

// The values travel as launch parameters, which CUDA copies at once: a host buffer would have to be waited for.
struct Words { u64 words[sizeof(Block) / 8]; };

extern "C" __global__ void describe(Words *block, const Words values) {
    for (u32 i = threadIdx.x; i < sizeof(Block) / 8; i += blockDim.x) block->words[i] = values.words[i];
}
