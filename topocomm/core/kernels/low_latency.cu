// The low-latency kernel for any program and any arrays. It reads its steps from a table.
#if !WIRE

// So many sources of a step are polled together.
constexpr int POLLED = 8;

// One step's work on one row.
struct Row {
    const RunArguments &launch;
    const Work &work;
    const Step &step;
    const Lines lines;
    i64 start;  // In the segment.
    int count;  // Items.

    __device__ const Operand &operand(int index) const { return OPERANDS_OF(work.table)[step.first_operand + index]; }
    __device__ bool is_in_lines(int index) const { return operand(index).buffer == SCRATCH; }
    __device__ bool has_items() const { return lane() * ITEMS < count; }
    __device__ Slice array(int index) const { return work.array(operand(index), step, start, count); }

    // A lane that has failed sends nothing more, but stays with its warp, which may have to exchange items.
    __device__ void run(bool &failed) const {
        Packet packet = {};
        Accumulator sum;
#pragma unroll 1
        for (int first = 0; first < step.source_count; first += POLLED) {
            // At most one source is the rank's own array.
            const int sources = min(step.source_count - first, POLLED);
            const u32 polled = __ballot_sync(WHOLE_WARP, lane() < sources && is_in_lines(first + lane()));
            const int own = __ffs(~polled) - 1;
            Packet own_packet = {};
            if (own < sources) {
                const Slice from = array(first + own);
                from.start_load(lane() * ITEMS, own_packet), from.finish_load(lane() * ITEMS, own_packet);
            }
            Flagged flagged[POLLED];
            failed |= !lines.receive(launch.control, flagged, own_packet, [&](int n) { return has_items() && polled >> n & 1; },
                                     [&](int n) { return operand(first + n).place; }, [&](int n) { return WRITER_OF(operand(first + n)); });
            UNROLLED(n, POLLED) {
                if (n >= sources) break;
                packet = flagged[n].packet();
                if (step.source_count > 1) sum.take(packet, operand(first + n).weight, first + n == 0);
            }
        }
        if (step.source_count > 1) sum.finish(packet, step.divisor);
        store(packet, !failed);
    }

    __device__ void store(const Packet &packet, bool sends) const {
#pragma unroll 1
        for (int target = step.source_count; target < step.source_count + step.target_count; target++) {
            if (!is_in_lines(target)) {
                if (const Slice to = array(target); to.handle) to.store(lane() * ITEMS, packet);
            } else if (sends && has_items()) {
                lines.send(operand(target).place, packet);
            }
        }
    }
};

// The rows of the chunks are dealt out to the blocks, and then to their warps.
__device__ inline int first_row(const Step &step, const Extent &extent) {
    const u32 warps = channels() * WORKING_WARPS, rows = (extent.count + ROW_ITEMS - 1) / ROW_ITEMS;
    return (warp() * channels() + channel() + step.position * rows) % warps;
}

// Visits the warp's rows. The lanes look at 32 steps at once, from the end of the table, where the first stage is.
template <class Visit> __device__ void for_each_row(const RunArguments &launch, const Work &work, u32 call, Visit visit) {
    const Step *steps = STEPS_OF(work.table);
#pragma unroll 1
    for (int last = work.table->step_count - 1; last >= 0; last -= 32) {
        bool has_work = false;
        if (lane() <= last) {
            const Extent extent(work, steps[last - lane()], launch.part);
            has_work = first_row(steps[last - lane()], extent) * ROW_ITEMS < extent.count;
        }
#pragma unroll 1
        for (u32 due = __ballot_sync(WHOLE_WARP, has_work); due; due &= due - 1) {
            const Step &step = steps[last + 1 - __ffs(due)];
            const Extent extent(work, step, launch.part);
#pragma unroll 1
            for (int item = first_row(step, extent) * ROW_ITEMS; item < extent.count; item += channels() * WORKING_WARPS * ROW_ITEMS) {
                const Lines lines(call, work.table->half, item * ITEM_BYTES + lane() * 16);
                visit(Row{launch, work, step, lines, extent.start + item, min(extent.count - item, ROW_ITEMS)});
            }
        }
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) run_low_latency(const RunArguments launch) {
    follow_previous_kernel();
    KernelState *state = launch.control.states + blockIdx.x;
    const Counts counts = Counts::of(state);
    const Work work = Work::in_shared_memory(launch);
    const u32 call = counts.low_latency_calls + 1;
    bool failed = __syncthreads_or(counts.has_failed);
    if (!failed && warp() < WORKING_WARPS)
        for_each_row(launch, work, call, [&](const Row &row) { row.run(failed); });
    else if (!failed)
        failed = !shake_hands(launch.control, counts, *work.table, HANDSHAKES_OF(work.table), work.table->handshake_count);
    if (end_launch(launch.control, state, counts, failed) && warp() < WORKING_WARPS)
        for_each_row(launch, work, call, [](const Row &row) { row.store({every_bit()}, false); });
}

#endif
