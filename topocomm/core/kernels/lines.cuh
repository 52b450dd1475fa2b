// The low-latency protocol. Flags travel inside the data, so a hop is one trip, with no fence and no barrier.
//
// Every link delivers an aligned word of 8 bytes whole. Half of each word is data, and half is the number of the launch.
// The data is never taken for a flag, so it may hold any bits. A line is two words, so a packet's 16 bytes take two lines.
//
// A warp takes the same rows of a chunk through all of its steps, in the order of their stages. So it has read an input
// before it overwrites that in place, and it only ever waits for earlier stages.
//
// No rank ends a launch before all have started it. So during launch n, the others are in n - 1, n or n + 1, and of the
// four buffers that launches use in turn, that of n + 2 is idle.

typedef u32 Flag;

struct Line {
    u64 low, high;

    __device__ static Line of(u32 first, u32 second, Flag flag) { return {(u64)first << 32 | flag, (u64)second << 32 | flag}; }
    __device__ bool has(Flag flag) const { return (Flag)low == flag & (Flag)high == flag; }
};

#if __CUDA_ARCH__ >= 700
#define EACH_WORD_ATOMIC "relaxed.sys"
#else
#define EACH_WORD_ATOMIC "volatile"
#endif

__device__ inline Line load_line(u64 address) {
    Line line;
    asm volatile("ld." EACH_WORD_ATOMIC ".global.v2.u64 {%0, %1}, [%2];" : "=l"(line.low), "=l"(line.high) : "l"(address));
    return line;
}

__device__ inline void store_line(u64 address, Line line) {
    asm volatile("st." EACH_WORD_ATOMIC ".global.v2.u64 [%0], {%1, %2};" : : "l"(address), "l"(line.low), "l"(line.high));
}

// A packet as it travels.
struct Flagged {
    Line one, two;

    __device__ static Flagged of(const Packet &packet, Flag flag) {
        return {Line::of(packet.whole.x, packet.whole.y, flag), Line::of(packet.whole.z, packet.whole.w, flag)};
    }
    // With no branch, so that all the sources' loads follow each other.
    __device__ bool has(Flag flag) const { return one.has(flag) & two.has(flag); }
    __device__ Packet packet() const { return {{u32(one.low >> 32), u32(one.high >> 32), u32(two.low >> 32), u32(two.high >> 32)}}; }
};

// Where a lane's lines lie in every slot of one launch. A grain's first lines lie together and its second ones after
// them, so that each of a warp's accesses covers whole grains.
struct Lines {
    u32 offset, call;

    // For the packet at this byte of a chunk.
    __device__ Lines(u32 call, u32 buffer_bytes, u32 byte) : offset(call % LOW_LATENCY_BUFFERS * buffer_bytes + 2 * byte - byte % GRAIN_BYTES), call(call) {}

    __device__ void send(u64 slot, const Packet &packet) const {
        const Flagged flagged = Flagged::of(packet, call);
        store_line(slot + offset, flagged.one), store_line(slot + offset + GRAIN_BYTES, flagged.two);
    }

    // Polls all the sources together. Those that are not `is_polled` take the value `own`. False if the call has failed.
    template <int COUNT, class IsPolled, class Slot, class Writer>
    __device__ bool receive(const Control &control, Flagged (&packets)[COUNT], const Packet &own, IsPolled is_polled, Slot slot, Writer writer) const {
        UNROLLED(n, COUNT) packets[n] = Flagged::of(own, is_polled(n) ? ~call : call);
        for (Deadline deadline;;) {
            int missing = -1;
            UNROLLED(n, COUNT)
                if (!packets[n].has(call)) missing = n, packets[n] = {load_line(slot(n) + offset), load_line(slot(n) + offset + GRAIN_BYTES)};
            if (missing < 0) return true;
            if (deadline.ends_wait(control, [&] { return writer(missing); })) return false;
        }
    }
};

// A flag comes round again after 2^32 launches, and a line that no launch had written meanwhile would pass for new. So
// now and then a warp overwrites some lines of the idle buffer with its own flag. All have had their turn after 2^19 launches.
__device__ inline void refresh_flags(const u64 (&buffers)[2], u32 buffer_bytes, u32 call) {
    constexpr u32 PERIOD = 16 * LOW_LATENCY_BUFFERS;
    if (call % PERIOD >= LOW_LATENCY_BUFFERS) return;
    // The size of a buffer is a power of two.
    const u32 byte = (call / PERIOD * 32 + lane()) * FLAGGED_LINE_BYTES & buffer_bytes - 1;
    UNROLLED(i, 2)
        if (buffers[i]) store_line(buffers[i] + ((call + 2) % LOW_LATENCY_BUFFERS * buffer_bytes + byte), Line::of(0, 0, call));
}

// The last warp's part of a launch. False if the call has failed.
template <class Header> __device__ inline bool shake_hands(const Control &control, const Counts &counts, const Header &rank, const Handshake *with, int count) {
    if (channel() == 0) {
        post_handshakes(control, with, count, counts.handshake());
        refresh_flags(rank.buffers, rank.half, counts.low_latency_calls + 1);
        if (lane() == 0) count_replay(control);
    }
    return await_handshakes<false>(control, with, count, rank.late_handshake, counts.handshake());
}

// The last warp counts the launch, also for the blocks that it lacks. True if any thread of the block has failed.
__device__ inline bool end_launch(const Control &control, KernelState *state, const Counts &counts, bool failed) {
    failed = __syncthreads_or(failed);
    if (const u32 block = lane() * channels() + channel(); warp() == WORKING_WARPS && block < MAX_CHANNELS)
        *(volatile u64 *)&state->low_latency_calls[block] = counts.low_latency_calls + 1;
    if (failed && threadIdx.x == 0) stay_failed(control, state);
    return failed;
}
