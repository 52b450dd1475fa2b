// The copy engine's one block between rounds. It makes the posts and waits of every rank and channel on the GPU.

__device__ inline const Table *table_of(const RunArguments &launch, int rank) { return (const Table *)(launch.tables + rank * launch.table_bytes); }

// Calls `visit(table, index, channel)` for each of the records that `count_of(table)` counts, spread over the threads.
template <class Count, class Visit> __device__ void for_each_flag(const RunArguments &launch, Count count_of, Visit visit) {
#pragma unroll 1
    for (int rank = 0; rank < launch.ranks; rank++) {
        const Table *table = table_of(launch, rank);
#pragma unroll 1
        for (int i = threadIdx.x; i < count_of(table) * launch.channels; i += blockDim.x)
            visit(table, i / launch.channels, i % launch.channels);
    }
}

// False if the call has failed, in any thread.
__device__ inline bool shake_all_hands(const RunArguments &launch, u64 number) {
    bool failed = false;
    if (warp() == 0) {
        for (int rank = 0; rank < launch.ranks; rank++)
            post_handshakes(launch.control, HANDSHAKES_OF(table_of(launch, rank)), table_of(launch, rank)->handshake_count, number);
        for (int rank = 0; rank < launch.ranks && !failed; rank++) failed = !await_handshakes(launch.control, table_of(launch, rank), number);
    }
    return !__syncthreads_or(failed);
}

// False if the call has failed, in any thread.
__device__ inline bool post_and_wait(const RunArguments &launch, u64 call) {
    bool failed = false;
    for_each_flag(launch, [](const Table *table) { return table->post_count; }, [&](const Table *table, int i, int channel) {
        post(POSTS_OF(table)[i], channel, call, launch.part + 1 - COPY_LAG, launch.pieces);
    });
    __syncthreads();
    for_each_flag(launch, [](const Table *table) { return table->wait_count; }, [&](const Table *table, int i, int channel) {
        failed = failed || !wait_for(launch, WAITS_OF(table)[i], channel, call, launch.part);
    });
    return !__syncthreads_or(failed);
}

// A call uses both halves of the scratch, so it counts as two, and shakes hands both before and after its rounds.
extern "C" __global__ void hand_over(const RunArguments launch) {
    // The ranks of a GPU count their calls alike, and fail together.
    KernelState *states = launch.control.states;
    const Counts counts = Counts::of(states);
    const u64 call = counts.calls + 1;
    bool failed = false;
    for (int rank = threadIdx.x; rank < launch.ranks; rank += blockDim.x) failed |= *(volatile u32 *)&states[rank].failed;
    failed = __syncthreads_or(failed);
    if (!failed && launch.part == 0) {
        failed = !shake_all_hands(launch, counts.handshake());
        if (!failed && threadIdx.x < launch.ranks) ask_cpu(launch, table_of(launch, threadIdx.x), call);
    }
    failed = failed || !post_and_wait(launch, call);
    // A peer that has failed cannot stop its copies, but it never gets this far.
    if (launch.ends_call) failed = failed || !shake_all_hands(launch, counts.handshake() + 1);
    for (int rank = threadIdx.x; rank < launch.ranks; rank += blockDim.x) {
        if (failed) stay_failed(launch.control, &states[rank]);
        if (launch.ends_call) *(volatile u64 *)&states[rank].calls = call + 1;
    }
    if (launch.ends_call && threadIdx.x == 0) count_replay(launch.control);
    const auto word = [&](int index) { return launch.spilled_words ? launch.spilled_words[index] : launch.words[index]; };
    for (int rank = 0; failed && launch.ends_call && rank < launch.ranks; rank++)
        spoil(word(table_of(launch, rank)->output), word(launch.array_count + rank));
}
