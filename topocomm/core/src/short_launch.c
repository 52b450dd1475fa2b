#include "short_launch.h"

#include <string.h>

#include "kernel_launch.h"

enum { PACKET_BYTES = 16, ROW_BYTES = 32 * PACKET_BYTES, WORKING_WARPS = KERNEL_THREADS / 32 - 1 };

/* Returns the end of what it has written. */
static char *append(char *end, const void *record, size_t bytes) { return (char *)memcpy(end, record, bytes) + bytes; }

/* Null if the kernel cannot take the step's arrays. */
static char *append_step(char *end, const GroupConfig *config, const Call *call, const Pipeline *pipeline, const Launch *launch,
                         const Table *table, const Step *step) {
    const Segment *segment = &pipeline->segments[launch->segments[step->segment]];
    const struct Span span = span_of(step, segment, pipeline->shift);
    const unsigned bytes = span.length > 0 ? span.length * call->prepared->itemsize : 0;
    const unsigned warps = call->prepared->low_latency_blocks * WORKING_WARPS, rows = (bytes + ROW_BYTES - 1) / ROW_BYTES;
    ShortStep record = {.bytes = bytes, .first_row = step->position * rows % warps, .divisor = step->divisor};
    char *start = end;
    end += sizeof record;
    for (int i = 0; i < step->source_count + step->target_count; i++) {
        const Operand *operand = OPERANDS_OF(table) + step->first_operand + i;
        const bool is_source = i < step->source_count;
        if (is_source) end = append(end, &(ShortSource){operand->place, operand->weight, WRITER_OF(*operand)}, sizeof(ShortSource));
        if (operand->buffer == SCRATCH) {
            if (!is_source) end = append(end, &operand->place, sizeof operand->place);
            continue;
        }
        const Array *array = local_array(config, call, launch->arrays[operand->array]);
        const uintptr_t address = (uintptr_t)array->address + (segment->first[operand->buffer] + span.first) * call->prepared->itemsize;
        if (bytes && (array->axes || !array->address || (address | bytes) % PACKET_BYTES)) return NULL;
        is_source ? (record.input = address, record.own = i) : (record.output = address);
    }
    append(start, &record, sizeof record);
    return end;
}

bool fill_short_arguments(const Dispatcher *dispatcher, const Call *call, const Pipeline *pipeline, int g, ShortArguments *arguments) {
    const Launch *launch = &call->prepared->launches[g];
    char *end = (char *)arguments->words;
    arguments->control = control_of(dispatcher, call, g);
    for (int rank = 0; rank < dispatcher->config->gpus[g].rank_count; rank++) {
        const Table *table = table_of(launch, rank);
        end = append(end, &(ShortRank){table->half, {table->buffers[0], table->buffers[1]}, table->late_handshake}, sizeof(ShortRank));
        /* The first stage is at the end of the table. */
        for (int i = table->step_count - 1; i >= 0; i--)
            if (!(end = append_step(end, dispatcher->config, call, pipeline, launch, table, STEPS_OF(table) + i))) return false;
        end = append(end, HANDSHAKES_OF(table), table->handshake_count * sizeof(Handshake));
    }
    return true;
}
