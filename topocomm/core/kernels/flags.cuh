// Flags between GPUs and CPUs. A release covers all that the block wrote before its last barrier.

#if __CUDA_ARCH__ >= 700
__device__ inline void release(u64 flag, u64 value) {
    asm volatile("st.release.sys.global.u64 [%0], %1;" : : "l"(flag), "l"(value) : "memory");
}

__device__ inline u64 acquire(u64 flag) {
    u64 value;
    asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(flag) : "memory");
    return value;
}
#else
__device__ inline void release(u64 flag, u64 value) {
    __threadfence_system();
    *(volatile u64 *)flag = value;
}

__device__ inline u64 acquire(u64 flag) {
    const u64 value = *(volatile u64 *)flag;
    __threadfence_system();
    return value;
}
#endif

__device__ inline u64 nanoseconds() {
    u64 now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
}

// The abort word is across PCIe, so a spin looks at it, and at the clock, only now and then.
constexpr u32 SPINS_BETWEEN_CHECKS = 256;

// Fails the communicator. The first cause stands.
__device__ inline void abort_call(const Control &control, u32 cause, int other) {
    if (volatile u32 *abort = control.abort; !*abort) *abort = cause << 16 | (u16)other;
}

// The deadline of one wait. A spin that passes it ends all the others.
struct Deadline {
    u32 spins = 0;
    u64 started = 0;

    // For each turn of a spin. `other()` gives the rank that it waits for.
    template <class Other> __device__ bool ends_wait(const Control &control, Other other) {
        if (++spins % SPINS_BETWEEN_CHECKS) return false;
        volatile u32 *abort = control.abort;
        if (*abort) return true;
        const u64 now = nanoseconds();
        if (!started) started = now;
        // Signed, as the clock may be set back.
        if ((i64)(now - started) <= (i64)control.timeout) return false;
        *abort = KERNEL_TIMED_OUT << 16 | (u16)other();
        return true;
    }
};

// One thread of a launch calls this. No two replays of a graph overlap, so it needs no atomic, which PCIe may lack.
__device__ inline void count_replay(const Control &control) {
    if (volatile u64 *replays = control.replays) *replays = *replays + 1;
}

// After a failure a rank must send nothing more: that would let its peers go on with what it never sent. A rank also
// counts as failed once it is closed, and then nothing has set the abort word yet.
__device__ inline void stay_failed(const Control &control, KernelState *state) {
    *(volatile u32 *)&state->failed = 1;
    abort_call(control, KERNEL_CLOSED, 0);
}
