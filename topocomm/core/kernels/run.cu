// The kernel that runs rounds: all of a rank's for the fused engine, and one at a time for the copy engine.
//
// A block takes its channel's slice of every piece through the steps, and only ever waits for the same channel of other
// ranks. Its last warp handles the flags. While the other warps work on round k, it posts round k - 1 and waits for what
// round k + 1 needs, so neither a fence nor a flag's trip holds up the data.

// So many sources of a step are loaded together.
constexpr int SOURCES = 4;
// The rows that a warp has in flight from one source. More of int8 would not fit in the registers.
constexpr int COPIED_ROWS = WIRE != WIRE_INT8 ? 4 : SCALARS == 4 ? 3 : 2;
// The same from each of several sources. Totals that take 16 registers for a packet leave room for only one.
constexpr int COMBINED_ROWS = SCALARS * (sizeof(Total) == 8 ? 2 : 1) < 16 ? 2 : 1;

// One step's work on one slice. Warps take it a batch of rows at a time.
struct Job {
    const Work &work;
    const Step &step;
    const int piece;
    const Extent extent;
    const u64 scratch_offset;

    __device__ Job(const Work &work, const Step &step, int piece, u64 call)
        : work(work), step(step), piece(piece), extent(work, step, (i64)piece * channels() + channel()),
          scratch_offset((call & 1) * work.table->half + channel() * slice_bytes(WIRE, extent.full_count, ITEM_BYTES)) {}

    __device__ int batch_items() const { return (WIRE || step.source_count == 1 ? COPIED_ROWS : COMBINED_ROWS) * ROW_ITEMS; }

    // Each step's batches go to the warps after those of the step before, so that short slices keep all warps busy.
    __device__ int first_item(int number) const {
        const u32 batches = (extent.count + batch_items() - 1) / batch_items();
        return (warp() + number * (batches % WORKING_WARPS)) % WORKING_WARPS * batch_items();
    }

    __device__ const Operand &operand(int index) const { return OPERANDS_OF(work.table)[step.first_operand + index]; }

    __device__ Slice slice(int index) const {
        const Operand &place = operand(index);
        if (place.buffer != SCRATCH) return work.array(place, step, extent.start, extent.count);
        const u64 copy = (u32)(piece + place.written_stage) % (u32)work.table->ring;
        const u32 before = SLOTS_BEFORE(place) * channels() * (u32)slice_bytes(WIRE, extent.full_count, ITEM_BYTES);
        return Slice::of_scratch(place.place + scratch_offset + copy * place.stride + before, extent.count);
    }

    template <int ROWS> __device__ void store(int at, const Packet (&packets)[ROWS]) const {
#pragma unroll 1
        for (int target = step.source_count; target < step.source_count + step.target_count; target++)
            if (const Slice to = slice(target); to.handle) UNROLLED(row, ROWS) to.store(at + row * ROW_ITEMS, packets[row]);
    }

#if WIRE
    // A row is few bytes here, so it takes several of one source to keep enough of them in flight.
    __device__ void run(int at) const {
        NarrowSum sums[COPIED_ROWS];
        Narrow sent[COPIED_ROWS];
#pragma unroll 1
        for (int source = 0; source < step.source_count; source++) {
            const Slice from = slice(source);
            const f32 weight = operand(source).weight;
            if (operand(source).buffer == SCRATCH) {
                Narrow::load(sent, from.handle, at, extent.count);
                UNROLLED(row, COPIED_ROWS) sums[row].take(sent[row].values(), weight, source == 0);
                continue;
            }
            Packet packets[COPIED_ROWS];
            UNROLLED(row, COPIED_ROWS) from.start_load(at + row * ROW_ITEMS, packets[row]);
            UNROLLED(row, COPIED_ROWS) from.finish_load(at + row * ROW_ITEMS, packets[row]);
            UNROLLED(row, COPIED_ROWS) sums[row].take(Values::of(packets[row]), weight, source == 0);
        }
        bool sends = false;
        for (int target = 0; target < step.target_count; target++) sends |= operand(step.source_count + target).buffer == SCRATCH;
        // What is only passed on is not narrowed again. Otherwise this rank's output must be what the others get.
        const bool rounds = sends && (step.source_count > 1 || operand(0).buffer != SCRATCH);
        UNROLLED(row, COPIED_ROWS) {
            sums[row].finish(step.divisor);
            if (rounds) sent[row] = Narrow::of(sums[row].sum), sums[row].sum = sent[row].values();
        }
#pragma unroll 1
        for (int target = step.source_count; target < step.source_count + step.target_count; target++) {
            const Slice to = slice(target);
            if (operand(target).buffer == SCRATCH)
                Narrow::store(sent, to.handle, at, extent.count);
            else if (to.handle)
                UNROLLED(row, COPIED_ROWS) to.store(at + row * ROW_ITEMS, sums[row].sum.packet());
        }
    }
#else
    __device__ void run(int at) const { step.source_count == 1 ? copy(at) : combine(at); }
#endif

    __device__ void copy(int at) const {
        Packet packets[COPIED_ROWS];
        const Slice from = slice(0);
        UNROLLED(row, COPIED_ROWS) from.start_load(at + row * ROW_ITEMS, packets[row]);
        UNROLLED(row, COPIED_ROWS) from.finish_load(at + row * ROW_ITEMS, packets[row]);
        store(at, packets);
    }

    __device__ void combine(int at) const {
        Accumulator sums[COMBINED_ROWS];
        Packet packets[SOURCES][COMBINED_ROWS];
#pragma unroll 1
        for (int first = 0; first < step.source_count; first += SOURCES) {
            bool is_irregular = false;
            UNROLLED(n, SOURCES) {
                const Slice from = first + n < step.source_count ? slice(first + n) : Slice{};
                UNROLLED(row, COMBINED_ROWS) {
                    from.start_load(at + row * ROW_ITEMS, packets[n][row]);
                    is_irregular |= from.is_irregular(at + row * ROW_ITEMS);
                }
            }
            UNROLLED(n, SOURCES) {
                if (first + n >= step.source_count) break;
                if (is_irregular) {
                    const Slice from = slice(first + n);
                    UNROLLED(row, COMBINED_ROWS) from.finish_load(at + row * ROW_ITEMS, packets[n][row]);
                }
                UNROLLED(row, COMBINED_ROWS) sums[row].take(packets[n][row], operand(first + n).weight, first + n == 0);
            }
        }
        UNROLLED(row, COMBINED_ROWS) sums[row].finish(packets[0][row], step.divisor);
        store(at, packets[0]);
    }
};

// The lanes look at 32 steps at once, and the warp then visits only those in which it has work. Each warp starts at
// another step, so that a GPU keeps all of its links busy.
__device__ inline void run_round(const Work &work, u64 call, int round, int pieces) {
    const Step *steps = STEPS_OF(work.table);
    const int count = work.table->step_count;
    const int skipped = work.table->writes_to_one_peer || !count ? 0 : (warp() + channel() * WORKING_WARPS) % count;
    const auto number_of = [&](int turn) { return turn + skipped - (turn + skipped < count ? 0 : count); };
#pragma unroll 1
    for (int base = 0; base < count; base += 32) {
        bool has_work = false;
        if (const int number = number_of(base + lane()); base + lane() < count && (u32)(round - steps[number].stage) < pieces) {
            const Job job(work, steps[number], round - steps[number].stage, call);
            has_work = job.first_item(number) < job.extent.count;
        }
#pragma unroll 1
        for (u32 due = __ballot_sync(WHOLE_WARP, has_work); due; due &= due - 1) {
            const int number = number_of(base + __ffs(due) - 1);
            const Job job(work, steps[number], round - steps[number].stage, call);
#pragma unroll 1
            for (int first = job.first_item(number); first < job.extent.count; first += WORKING_WARPS * job.batch_items())
                job.run(first + lane() * ITEMS);
        }
    }
}

__device__ inline void post(const Post &post, int channel, u64 call, int rounds, int pieces) {
    if (rounds >= ROUND(post.first, pieces) && rounds <= ROUND(post.last, pieces)) release(post.flag + 8 * channel, PROGRESS(call, rounds));
}

// False if the call has failed.
__device__ inline bool wait_for(const RunArguments &launch, const Wait wait, int channel, u64 call, int round) {
    if (round < ROUND(wait.first, launch.pieces) || round >= ROUND(wait.end, launch.pieces)) return true;
    for (Deadline deadline; !HAS_REACHED(acquire(wait.flag + 8 * channel), PROGRESS(call, round + 1 - wait.lag));)
        if (deadline.ends_wait(launch.control, [&] { return wait.other; })) return false;
    return true;
}

// Tells the threads of the rank's NUMA node which job this call is. See src/proxy.h.
__device__ inline void ask_cpu(const RunArguments &launch, const Table *table, u64 call) {
    if (table->request) *(volatile u64 *)table->request = PROGRESS(call, launch.job);
}

// The last warp's part of a round. False if the call has failed.
__device__ inline bool hand_over_round(const RunArguments &launch, const Table *table, u64 call, u64 handshake, int round) {
    if (round < table->first_round && channel() == 0) {
        post_handshakes(launch.control, HANDSHAKES_OF(table), table->handshake_count, handshake);
        if (lane() == 0) ask_cpu(launch, table, call);
    }
    if (round == table->first_round - table->shakes_hands_first && !await_handshakes(launch.control, table, handshake)) return false;
#pragma unroll 1
    for (int i = lane(); i < table->post_count && round > table->first_round; i += 32)
        post(POSTS_OF(table)[i], channel(), call, round, launch.pieces);
    // A lane that waits must not hold up one that has yet to post.
    __syncwarp();
#pragma unroll 1
    for (int i = lane(); i < table->wait_count; i += 32)
        if (!wait_for(launch, WAITS_OF(table)[i], channel(), call, round + 1)) return false;
    return true;
}

__device__ inline void spoil(u64 output, i64 length) {
#pragma unroll 1
    for (i64 first = threadIdx.x * ITEMS; output && first < length; first += blockDim.x * ITEMS)
        store_irregular(output, first, min(length - first, (i64)ITEMS), 0, every_bit());
}

// The last block to finish counts the call, and spoils the output if any block has failed.
__device__ inline void finish(const Control &control, u64 output, i64 output_length, KernelState *state, u64 call, bool failed) {
    constexpr u32 FAILURE = 1 << 16;
    bool spoils = false;
    if (threadIdx.x == 0) {
        u32 finished = failed ? 1 + FAILURE : 1;
        if (channels() > 1) {
            __threadfence();
            finished += atomicAdd(&state->finished_blocks, finished);
        }
        if (finished % FAILURE == channels()) {
            *(volatile u32 *)&state->finished_blocks = 0;
            *(volatile u64 *)&state->calls = call;
            count_replay(control);
            if ((spoils = finished > FAILURE)) __threadfence(), stay_failed(control, state);
        }
    }
    if (__syncthreads_or(spoils)) spoil(output, output_length);
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) run(const RunArguments launch) {
    follow_previous_kernel();
    KernelState *state = launch.control.states ? launch.control.states + blockIdx.x : nullptr;
    // Not in registers, of which a narrow wire has none to spare.
    __shared__ Counts counts;
    const Counts loaded = state && threadIdx.x == THREADS - 1 ? Counts::of(state) : Counts{};
    const Work work =
        launch.fits_in_shared ? Work::in_shared_memory(launch) : Work::at(launch, Work::table_of(launch), launch.spilled_words);
    if (threadIdx.x == THREADS - 1) counts = loaded;
    bool failed = __syncthreads_or(loaded.has_failed);
    const u64 call = counts.calls + 1;
    const int first = state ? work.table->first_round : launch.part, end = state ? ROUND(work.table->end_round, launch.pieces) : first + 1;

#pragma unroll 1
    for (int round = first - 1; round <= end && !failed; round++) {
        if (warp() < WORKING_WARPS) {
            if (round >= first && round < end) run_round(work, call, round, launch.pieces);
        } else if (state) {
            failed = !hand_over_round(launch, work.table, call, counts.handshake(), round);
        }
        failed = __syncthreads_or(failed);
    }
    if (state) finish(launch.control, work.arrays[work.table->output], work.arrays[launch.array_count + blockIdx.x], state, call, failed);
}
