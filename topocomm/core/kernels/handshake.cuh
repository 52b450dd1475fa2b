// The handshake: in every launch, each rank tells all the others which call it is in, and hears the same from them.
//
// It runs beside the data, in a warp of its own, and gives two guarantees.
// - No rank ends a launch with a result unless all have made the same call. The hosts cannot see to that for a graph's
//   replay, or for a call that they launch without waiting for each other.
// - No rank ends a launch before all have started it. So the scratch of the launch before is free.
//
// A word has the number of the launch above, and the call's signature below. Ranks that exchange data post in each
// other's memory, and the rest in host memory.

constexpr int SIGNATURE_BITS = 24;

// That a rank has started needs no fence: all that came before its kernel is complete.
__device__ inline void post_handshake(const Control &control, u64 place, u64 number) {
    *((volatile u64 *)place + number % 2) = number << SIGNATURE_BITS | control.signature % (1 << SIGNATURE_BITS);
}

// False if the call has failed. With ACQUIRES, all that the other rank did in earlier launches is visible afterwards.
template <bool ACQUIRES>
__device__ inline bool await_handshake(const Control &control, const Handshake &with, u64 late_place, u64 number, bool is_sender) {
    const u64 awaited = number - is_sender, place = with.wait + awaited % 2 * 8;
    for (Deadline deadline;;) {
        const u64 difference = (ACQUIRES ? acquire(place) : *(volatile u64 *)place) ^ awaited << SIGNATURE_BITS;
        if (difference >> SIGNATURE_BITS == 0) {
            if (is_sender || difference == control.signature % (1 << SIGNATURE_BITS)) return true;
            abort_call(control, KERNEL_MISMATCHED, with.other);
            return false;
        }
        // The other rank may be in a call in which the two exchange no data, and so be looking in host memory.
        if (deadline.spins == SPINS_BETWEEN_CHECKS && late_place) post_handshake(control, late_place, number);
        if (deadline.ends_wait(control, [&] { return with.other; })) return false;
    }
}

// A whole warp calls the functions below. Only one block of a rank posts, but all wait.
__device__ inline void post_handshakes(const Control &control, const Handshake *with, int count, u64 number) {
#pragma unroll 1
    for (int i = lane(); i < count; i += 32) post_handshake(control, with[i].post, number);
    // A lane that waits must not hold up one that has yet to post.
    __syncwarp();
}

// Each lane answers for its own ranks.
template <bool ACQUIRES>
__device__ inline bool await_handshakes(const Control &control, const Handshake *with, int count, u64 late_place, u64 number, bool is_sender = false) {
    bool are_alike = true;
#pragma unroll 1
    for (int first = 0; first < count; first += 32)
        if (first + lane() < count && are_alike) are_alike = await_handshake<ACQUIRES>(control, with[first + lane()], late_place, number, is_sender);
    return are_alike;
}

__device__ inline bool await_handshakes(const Control &control, const Table *table, u64 number) {
    const bool own = await_handshakes<true>(control, HANDSHAKES_OF(table), table->handshake_count, table->late_handshake, number, table->is_sender);
    return !__ballot_sync(WHOLE_WARP, !own);
}
