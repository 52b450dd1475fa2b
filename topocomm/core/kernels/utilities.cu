// Small kernels that need no table.

extern "C" __global__ void write(const WriteArguments what) {
    for (u32 i = threadIdx.x; i < what.count; i += blockDim.x) what.target[i] = what.words[i];
}

// Copies between two arrays of any strides, either of which may be a peer's.
extern "C" __global__ void move(const MoveArguments what) {
    for (i64 i = blockIdx.x * (i64)blockDim.x + threadIdx.x; i < what.count; i += gridDim.x * (i64)blockDim.x)
        *item_at(what.target, what.target_first + i) = *item_at(what.source, what.source_first + i);
}

#if !WIRE
// Combines rows that lie one after another, from first to last, with the arithmetic of a step.
extern "C" __global__ void combine(const CombineArguments what) {
    const SCALAR *rows = (const SCALAR *)what.rows;
    for (i64 i = blockIdx.x * (i64)blockDim.x + threadIdx.x; i < what.count; i += gridDim.x * (i64)blockDim.x) {
        Total total = COMBINE::term(widen(rows[i]), what.weights[0]);
        for (int row = 1; row < what.row_count; row++)
            total = COMBINE::next(total, COMBINE::term(widen(rows[row * what.count + i]), what.weights[row]));
        narrow(((SCALAR *)what.target)[i], COMBINE::finish(total, what.divisor));
    }
}
#else
extern "C" __global__ void combine(const NarrowArguments what) {
    const i64 row_bytes = slice_bytes(WIRE, what.count, ITEM_BYTES), at = lane() * ITEMS;
    for (i64 first = (blockIdx.x * (i64)blockDim.x + threadIdx.x) / 32 * ROW_ITEMS; first < what.count; first += gridDim.x * (i64)blockDim.x * ITEMS) {
        const int count = min(what.count - first, (i64)ROW_ITEMS);
        NarrowSum sum;
        Narrow sent[1];
        for (int row = 0; row < what.row_count; row++) {
            Packet packet;
            if (row == what.exact_row) {
                const Slice from = Slice::of_array((u64)what.exact, first, count);
                from.start_load(at, packet), from.finish_load(at, packet);
            } else {
                Narrow::load(sent, (u64)what.rows + row * row_bytes, first + at, what.count);
            }
            sum.take(row == what.exact_row ? Values::of(packet) : sent->values(), what.weights[row], row == 0);
        }
        sum.finish(what.divisor);
        if (what.narrow_target) {
            *sent = Narrow::of(sum.sum), sum.sum = sent->values();
            Narrow::store(sent, (u64)what.narrow_target, first + at, what.count);
        }
        if (what.target) Slice::of_array((u64)what.target, first, count).store(at, sum.sum.packet());
    }
}
#endif
