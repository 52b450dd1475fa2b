#include "rounds.h"

#include <stdbool.h>

enum { INPUT, OUTPUT, PACKED_BYTES = 8192 };

static int64_t lesser(int64_t a, int64_t b) { return a < b ? a : b; }

static void run_step(const Lane *lane, const Step *step, const Array *arrays, uint64_t call, int piece, int channel) {
    const Table *table = lane->table;
    const Operand *operands = OPERANDS_OF(table) + step->first_operand;
    const int64_t itemsize = lane->itemsize, start = ((int64_t)piece * table->channels + channel) * step->slice;
    const int64_t length = lesser(step->slice, step->length - start);
    const int operand_count = step->source_count + step->target_count;

    bool strided = false;
    for (int i = 0; i < operand_count; i++) strided |= operands[i].array >= 0 && arrays[operands[i].array].axes;
    const int64_t most = strided ? PACKED_BYTES / itemsize : length;
    char packed[2][PACKED_BYTES];

    for (int64_t done = 0; done < length; done += most) {
        const int64_t count = lesser(most, length - done);
        char *places[MAX_SOURCES + MAX_TARGETS];
        float weights[MAX_SOURCES];
        int used = 0;
        int64_t scatter_to = -1;
        for (const Operand *operand = operands; operand < operands + operand_count; operand++) {
            if (used < step->source_count) weights[used] = operand->weight;
            if (operand->array < 0) {
                const int64_t copy = (piece + operand->written_stage) % table->ring;
                places[used++] = (char *)operand->place + (call & 1) * table->half + copy * operand->stride +
                                 (channel * step->slice + done) * itemsize;
                continue;
            }
            const Array *array = &arrays[operand->array];
            const int64_t first = operand->place + start + done;
            if (!array->address) continue;
            places[used++] = array->axes ? packed[operand->array] : array->address + first * itemsize;
            if (array->axes && operand->array == INPUT) gather(packed[INPUT], array, first, count, itemsize);
            if (array->axes && operand->array == OUTPUT) scatter_to = first;
        }
        const Reduction reduction = {places + step->source_count, (const char *const *)places, weights,
                                     step->source_count,          used - step->source_count,   step->divisor};
        combine(lane->loop, &reduction, count * itemsize);
        if (scatter_to >= 0) scatter(&arrays[OUTPUT], packed[OUTPUT], scatter_to, count, itemsize);
    }
}

void run_round(const Lane *lane, const Array *arrays, uint64_t call, int round, int channel) {
    const Table *table = lane->table;
    for (const Step *step = STEPS_OF(table); step < STEPS_OF(table) + table->step_count; step++)
        if (round >= step->stage && round < step->stage + table->pieces)
            run_step(lane, step, arrays, call, round - step->stage, channel);
}
