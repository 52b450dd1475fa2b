// What both protocols' kernels do with a table: copy it to shared memory, find a step's work, and combine its sources.
//
// Block (x, y) is channel y of the x-th rank on the GPU. Blocks start in that order, so ranks that share a GPU make
// progress even if only one channel of each is resident. Compiled with ITEM_BYTES, SCALAR, COMBINE and WIRE defined.

// The last warp handles the flags and the handshake.
constexpr int THREADS = KERNEL_THREADS, WARPS = THREADS / 32, WORKING_WARPS = WARPS - 1;
// A grain has 1 << SHIFT items.
constexpr int SHIFT = ITEM_BYTES == 1 ? 7 : ITEM_BYTES == 2 ? 6 : ITEM_BYTES == 4 ? 5 : ITEM_BYTES == 8 ? 4 : 3;
static_assert(ITEM_BYTES << SHIFT == GRAIN_BYTES);

#define UNROLLED(index, count) _Pragma("unroll") for (int index = 0; index < (count); index++)

__device__ inline int warp() { return threadIdx.x / 32; }
__device__ inline int channel() { return blockIdx.y; }
__device__ inline int channels() { return gridDim.y; }

// A rank's table, with the arrays and the segments of the call.
struct Work {
    const Table *table;
    const u64 *arrays;
    const Segment *segments;

    __device__ static const u64 *table_of(const RunArguments &launch) {
        return (const u64 *)(launch.tables + blockIdx.x * launch.table_bytes);
    }

    __device__ static Work at(const RunArguments &launch, const u64 *table, const u64 *words) {
        return {(const Table *)table, words, (const Segment *)(words + launch.array_count + gridDim.x)};
    }

    // It may be read only after the next barrier.
    __device__ static Work in_shared_memory(const RunArguments &launch) {
        extern __shared__ u64 shared[];
        // Each thread has so many loads in flight, so that up to 12 KiB take one trip.
        constexpr int TOGETHER = 4;
        const int table_words = launch.table_bytes / 8, loaded = table_words + (launch.spilled_words ? launch.word_count : 0);
#pragma unroll 1
        for (int first = threadIdx.x; first < loaded; first += TOGETHER * THREADS) {
            u64 words[TOGETHER] = {};
            UNROLLED(n, TOGETHER)
                if (const int i = first + n * THREADS; i < loaded)
                    words[n] = __ldcg(i < table_words ? table_of(launch) + i : launch.spilled_words + i - table_words);
            UNROLLED(n, TOGETHER)
                if (first + n * THREADS < loaded) shared[first + n * THREADS] = words[n];
        }
        // A warp's loads of different parameters would take turns, so each warp copies its own few.
#pragma unroll 1
        for (int i = warp(); !launch.spilled_words && i < launch.word_count; i += WARPS)
            if (lane() == 0) shared[table_words + i] = launch.words[i];
        return at(launch, shared, shared + table_words);
    }

    __device__ Slice array(const Operand &operand, const Step &step, i64 start, int count) const {
        return Slice::of_array(arrays[operand.array], segments[step.segment].first[operand.buffer] + start, count);
    }
};

// The numbers of a launch, and whether an earlier one has failed. They may be raised only after a barrier.
struct Counts {
    u64 calls, low_latency_calls;
    u32 has_failed;

    __device__ static Counts of(const volatile KernelState *state) { return {state->calls, state->low_latency_calls[channel()], state->failed}; }

    __device__ u64 handshake() const { return calls + low_latency_calls + 1; }
};

// A kernel may be launched while the one before it in its stream still runs. It calls this before it touches memory.
//
// It never lets the next kernel start early. That would fill the GPU, where a peer may need room for another collective.
__device__ inline void follow_previous_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" : : : "memory");
#endif
}

// The items of one slice of a step's chunk. `start` counts from the start of the segment.
struct Extent {
    i64 start;
    int count, full_count;

    __device__ Extent(const Work &work, const Step &step, i64 slice) {
        const Span span = span_of(&step, work.segments + step.segment, SHIFT);
        start = span.first + slice * span.slice, full_count = span.slice;
        count = max(0LL, min(span.slice, span.length - slice * span.slice));
    }
};

typedef decltype(COMBINE::term(widen(SCALAR()), 0)) Total;

template <class Scalar, class Wide> __device__ inline void narrow(Packet &, Scalar (&to)[SCALARS], const Wide (&values)[SCALARS]) {
    UNROLLED(i, SCALARS) narrow(to[i], values[i]);
}

#if __CUDA_ARCH__ >= 800
__device__ inline void narrow(Packet &to, bf16 (&)[8], const f32 (&values)[8]) {
    u32 pairs[4];
    UNROLLED(i, 4) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pairs[i]) : "f"(values[2 * i + 1]), "f"(values[2 * i]));
    to.whole = {pairs[0], pairs[1], pairs[2], pairs[3]};
}
#endif

// The combination of one packet of each source, from left to right.
struct Accumulator {
    Total totals[SCALARS] = {};

    __device__ void take(const Packet &packet, f32 weight, bool is_first) {
        UNROLLED(i, SCALARS) {
            const Total term = COMBINE::term(widen(packet.scalars[i]), weight);
            totals[i] = is_first ? term : COMBINE::next(totals[i], term);
        }
    }

    __device__ void finish(Packet &result, int divisor) const {
        decltype(COMBINE::finish(Total(), 1)) finished[SCALARS];
        UNROLLED(i, SCALARS) finished[i] = COMBINE::finish(totals[i], divisor);
        narrow(result, result.scalars, finished);
    }
};

// The output of a call that has failed. It makes floats NaN.
__device__ inline uint4 every_bit() { return {~0U, ~0U, ~0U, ~0U}; }
