// The low-latency kernel for one short program. It is compiled with the program's steps as SERIES, with the
// other ranks as PEERS, and with the ranks of the GPU as RANKS. The launch's parameters have every address and length.
//
// So a warp reads no table and passes no barrier before it sends. It loads its data, and the number of the launch beside that.

// Volatile, or the compiler would put it off until the rank is known not to have failed.
__device__ inline uint4 load_at_once(u64 address) {
    uint4 to;
    asm volatile("ld.volatile.global.v4.u32 {%0, %1, %2, %3}, [%4];" : "=r"(to.x), "=r"(to.y), "=r"(to.z), "=r"(to.w) : "l"(address) : "memory");
    return to;
}

// The rows are dealt out to the blocks, and then to their warps.
__device__ inline u32 stride() { return channels() * WORKING_WARPS * 32 * 16; }

// Where the warp's first row of a step begins.
__device__ inline u32 first_byte(const ShortStep &step) {
    const u32 byte = (warp() * channels() + channel() + step.first_row) * 32 * 16;
    return byte < stride() ? byte : byte - stride();
}

// A series of COUNT steps of one shape. With READS, one of the SOURCES is the rank's input. TARGETS are those in scratch,
// and with WRITES the output is another.
template <int COUNT, int SOURCES, bool READS, int TARGETS, bool WRITES, bool DIVIDES> struct Series {
    static constexpr int STEP_WORDS = (sizeof(ShortStep) + SOURCES * sizeof(ShortSource)) / 8 + TARGETS, WORDS = COUNT * STEP_WORDS;
    static constexpr bool POLLS = SOURCES > READS;

    // Calls `visit(step, byte)` for each of the lane's packets. Each lane first looks at one step, for the whole warp.
    template <class Visit> __device__ static void for_each_packet(const u64 *words, Visit visit) {
        const auto step = [&](int number) -> const ShortStep & { return *(const ShortStep *)(words + number * STEP_WORDS); };
        u32 due = COUNT == 1 ? 1 : __ballot_sync(WHOLE_WARP, lane() < COUNT && first_byte(step(lane())) < step(lane()).bytes);
#pragma unroll 1
        for (; due; due &= due - 1) {
            const ShortStep &next = step(COUNT == 1 ? 0 : __ffs(due) - 1);
#pragma unroll 1
            for (u32 byte = first_byte(next) + lane() * 16; byte < next.bytes; byte += stride()) visit(next, byte);
        }
    }

    __device__ static void run(const Control &control, const KernelState *state, u32 buffer_bytes, const u64 *words, bool &failed) {
        for_each_packet(words, [&](const ShortStep &step, u32 byte) {
            const ShortSource *sources = (const ShortSource *)(&step + 1);
            Packet packet = {};
            if (READS) packet.whole = load_at_once(step.input + byte);
            // Here, so that the two loads are in flight together. A warp stalls at the first use of either.
            const u32 call = *(const volatile u64 *)&state->low_latency_calls[channel()] + 1;
            failed |= *(const volatile u32 *)&state->failed;
            const Lines lines(call, buffer_bytes, byte);
            if constexpr (POLLS) {
                Flagged flagged[SOURCES];
                const auto is_polled = [&](int n) { return !READS || n != step.own; };
                if (failed || !lines.receive(control, flagged, packet, is_polled, [&](int n) { return sources[n].place; },
                                             [&](int n) { return sources[n].writer; })) {
                    failed = true;
                    return;
                }
                packet = flagged->packet();
                Accumulator sum;
                UNROLLED(n, SOURCES) sum.take(flagged[n].packet(), sources[n].weight, n == 0);
                if (SOURCES > 1) sum.finish(packet, DIVIDES ? step.divisor : 1);
            }
            if (!failed) UNROLLED(n, TARGETS) lines.send(((const u64 *)(sources + SOURCES))[n], packet);
            if (WRITES) __stcg((uint4 *)(step.output + byte), packet.whole);
        });
    }

    __device__ static void spoil(const u64 *words) {
        if (WRITES) for_each_packet(words, [](const ShortStep &step, u32 byte) { __stcg((uint4 *)(step.output + byte), every_bit()); });
    }
};

template <class... Each> struct Steps {
    static constexpr int WORDS = (Each::WORDS + ...);

    __device__ static void run(const Control &control, const KernelState *state, u32 buffer_bytes, const u64 *words, bool &failed) {
        ((Each::run(control, state, buffer_bytes, words, failed), words += Each::WORDS), ...);
    }

    __device__ static void spoil(const u64 *words) { ((Each::spoil(words), words += Each::WORDS), ...); }
};

// The start of `ShortArguments`. The driver copies only as much as a kernel declares.
struct Arguments {
    Control control;
    struct {
        ShortRank rank;
        u64 steps[Steps<SERIES>::WORDS];
        Handshake handshakes[PEERS];
    } ranks[RANKS];
};
static_assert(sizeof(Arguments) <= sizeof(ShortArguments));

extern "C" __global__ void __launch_bounds__(THREADS, 1) run_short(const Arguments launch) {
    follow_previous_kernel();
    const int position = RANKS > 1 ? blockIdx.x : 0;
    const auto &own = launch.ranks[position];
    KernelState *state = launch.control.states + position;
    Counts counts = {};
    bool failed = false;
    if (warp() < WORKING_WARPS) Steps<SERIES>::run(launch.control, state, own.rank.half, own.steps, failed);
    // By a condition of its own, so that the compiler leaves the steps at the start of the code.
    if (threadIdx.x >= blockDim.x - 32) {
        counts = Counts::of(state);
        failed = __ballot_sync(WHOLE_WARP, counts.has_failed) || !shake_hands(launch.control, counts, own.rank, own.handshakes, PEERS);
    }
    if (end_launch(launch.control, state, counts, failed) && warp() < WORKING_WARPS) Steps<SERIES>::spoil(own.steps);
}
