// Runs operations on the communicator. Only the thread whose turn it is may use it.
#pragma once

#include <ATen/ATen.h>

#include "operation.h"

namespace topocomm {

class Runner {
   public:
    explicit Runner(Communicator &communicator) : communicator_(communicator) {}

    void run(const Operation &operation) {
        const Kind &kind = operation.kind;
        const bool has_parts = !operation.counts.empty(), takes_lists = has_parts && communicator_.is_one_machine;
        const Tensors scaled = operation.factor ? premultiplied(operation) : Tensors();
        Buffer input(operation.factor ? scaled : operation.inputs, false, takes_lists, kind.itemsize);
        Buffer output(operation.outputs, true, takes_lists, kind.itemsize);
        const auto trim = c10::make_scope_exit([&] { scratch_[0].end_call(), scratch_[1].end_call(); });
        if (!output.is_in_place) output.stage_in(scratch_[1]);
        if (!input.is_in_place || (output.is_in_place && would_overwrite(operation, input, output))) {
            // A whole array that is staged both ways needs one copy.
            input.stage_in(scratch_[!has_parts && !output.is_in_place]);
            input.read();
        }
        const long long whole = std::max(input.bytes, output.bytes) / kind.itemsize;
        const std::vector<long long> exchanged =
            kind.collective == c::ALL_TO_ALL ? exchange_sizes(operation.counts) : std::vector<long long>();
        const std::vector<long long> &rows = exchanged.empty() ? operation.counts : exchanged;
        c::HostCall call{.arrays = {input.address, output.address},
                         .counts = {input.bytes / kind.itemsize, output.bytes / kind.itemsize},
                         .starts = {input.starts(), output.starts()},
                         .rows = has_parts ? rows.data() : &whole,
                         .segment_count = has_parts ? (int)rows.size() : 1,
                         .has_counts = std::adjacent_find(rows.begin(), rows.end(), std::not_equal_to()) != rows.end()};
        communicator_.call(kind, call);
        if (!output.is_in_place) output.write();
    }

    // It gathers only the rows that the ranks have touched, and every rank adds them up in the same order.
    void sum_sparse(const at::Tensor &tensor, bool averages) {
        c10::InferenceMode mode(tensor.is_inference());
        at::NoGradGuard no_grad;
        const at::Tensor own = tensor.coalesce();
        const long long kind = c10::get_hash(own.sizes().vec(), own.sparse_dim(), (int)own.scalar_type());
        const std::vector<long long> every = communicator_.exchange("sparse all_reduce", {own._nnz(), kind});
        long long total = 0;
        for (size_t i = 0; i < every.size(); total += every[i], i += 2)
            if (every[i + 1] != kind)
                fail("MismatchError: all_reduce: this rank's sparse tensor is ", own.dtype(), own.sizes(), ", and another's differs.");
        const auto gather = [&](const at::Tensor &part) {
            std::vector<int64_t> shape = part.sizes().vec();
            shape[0] = total;
            Operation operation{{c::ALL_GATHER}, {part}, {at::empty(shape, part.options())}};
            for (size_t i = 0; i < every.size(); i += 2)
                operation.counts.push_back(total ? operation.outputs[0].nbytes() / total * every[i] : 0);
            run(operation);
            return operation.outputs[0];
        };
        const at::Tensor indices = gather(own._indices().t()), values = gather(own._values());
        const at::Tensor sum = at::_sparse_coo_tensor_unsafe(indices.t(), values, own.sizes(), own.options()).coalesce();
        tensor.copy_(averages ? sum / communicator_.size : sum);
    }

    // gloo takes several tensors from one rank, whatever the other ranks pass. The operation is on one of them.
    void run_for_all(const Operation &operation, const at::Tensor &own, const Tensors &tensors) {
        const std::string_view op = operation.kind.op;
        BelowAutograd guard;
        for (size_t i = 1; operation.kind.collective == c::ALL_REDUCE && i < tensors.size(); i++)
            own.copy_(op == "prod"  ? own * tensors[i]
                      : op == "min" ? own.minimum(tensors[i])
                      : op == "max" ? own.maximum(tensors[i])
                                    : own + tensors[i]);
        run(operation);
        for (const at::Tensor &each : tensors) each.copy_(own);
    }

   private:
    static Tensors premultiplied(const Operation &operation) {
        BelowAutograd guard;
        const at::Tensor &factor = operation.factor->tensor_factor;
        Tensors scaled;
        for (const at::Tensor &each : operation.inputs)
            scaled.push_back(each * (factor.defined() ? factor.item() : operation.factor->double_factor));
        return scaled;
    }

    // The core allows one overlap: a whole array with itself, or a rank's own part with its place in the whole.
    bool would_overwrite(const Operation &operation, const Buffer &input, const Buffer &output) const {
        const int collective = operation.kind.collective, rank = communicator_.rank;
        const auto own_start = [&](const Buffer &buffer, bool has_parts) {
            if (!has_parts) return buffer.address;
            if (buffer.parts.size() > 1) return buffer.parts[rank].start;
            return buffer.address + std::accumulate(&operation.counts[0], &operation.counts[rank], 0LL) * operation.kind.itemsize;
        };
        int overlaps = 0;
        for (const Buffer::Part &read : input.parts)
            for (const Buffer::Part &written : output.parts) overlaps += read.overlaps(written);
        return overlaps && (overlaps > 1 || collective == c::ALL_TO_ALL ||
                            own_start(input, collective % 3 == c::EACH) != own_start(output, collective / 3 == c::EACH));
    }

    // Each rank knows only its own splits. This gives the bytes from each rank to each.
    std::vector<long long> exchange_sizes(const std::vector<long long> &own) {
        const int size = communicator_.size;
        const std::vector<long long> every = communicator_.exchange("all_to_all with split sizes", own);
        std::vector<long long> rows(size * size);
        for (int sender = 0; sender < size; sender++)
            for (int receiver = 0; receiver < size; receiver++) {
                const long long sent = every[2 * size * sender + receiver], expected = every[2 * size * receiver + size + sender];
                if ((rows[sender * size + receiver] = sent) != expected)
                    fail("MismatchError: all_to_all: rank ", communicator_.global_ranks[sender], " sends ", sent, " bytes to rank ",
                         communicator_.global_ranks[receiver], ", whose split sizes expect ", expected, ". No tensor was changed.");
            }
        return rows;
    }

    Communicator &communicator_;
    Scratch scratch_[2];
};

} // namespace topocomm
