// The c10d::Backend. It turns the arguments of each of torch's calls into operations, which its Router runs.
#pragma once

#include "router.h"

#if TORCH_MINOR >= 14
#define ALL_GATHER_SINGLE all_gather_single
#define ALL_GATHER_SINGLE_COALESCED all_gather_single_coalesced
#define REDUCE_SCATTER_SINGLE reduce_scatter_single
#define REDUCE_SCATTER_SINGLE_COALESCED reduce_scatter_single_coalesced
#define ALL_TO_ALL_SINGLE all_to_all_single
#else
#define ALL_GATHER_SINGLE _allgather_base
#define ALL_GATHER_SINGLE_COALESCED allgather_into_tensor_coalesced
#define REDUCE_SCATTER_SINGLE _reduce_scatter_base
#define REDUCE_SCATTER_SINGLE_COALESCED reduce_scatter_tensor_coalesced
#define ALL_TO_ALL_SINGLE alltoall_base
#endif

namespace topocomm {

class Backend final : public Router {
    using Lists = std::vector<Tensors>;
    using Type = c10d::OpType;

   public:
    using Router::Router;

    WorkPointer allreduce(Tensors &tensors, const c10d::AllreduceOptions &options) override {
        const bool averages = options.reduceOp.op_ == c10d::ReduceOp::AVG, is_sparse = !tensors.empty() && tensors[0].is_sparse();
        const CallView call{Type::ALLREDUCE, "all_reduce", tensors, tensors, averages};
        std::string why = obstacle(options.reduceOp, tensors);
        if (tensors.size() > 1 && (averages || is_sparse)) why = SEVERAL;
        if (is_sparse && !averages && options.reduceOp.op_ != c10d::ReduceOp::SUM) why = "it is sparse";
        if (is_gloos(call, std::move(why), true)) return from_gloo(gloo_->allreduce(tensors, options));
        if (is_sparse)
            return start_task(call, options,
                              [group = group_.get(), own = tensors[0], averages] { group->runner.sum_sparse(own, averages); });
        return start_for_all(call, options, std::move(Operation{{c::ALL_REDUCE}, {tensors[0]}, {tensors[0]}}.reducing(options.reduceOp)),
                             0);
    }

    WorkPointer allreduce_sparse(Tensors &tensors, const c10d::AllreduceOptions &options) override { return allreduce(tensors, options); }

    // Small tensors share a call. That stays too short for a narrow wire, which would give one its neighbour's scale.
    WorkPointer allreduce_coalesced(Tensors &tensors, const c10d::AllreduceCoalescedOptions &options) override {
        const CallView call{Type::ALLREDUCE_COALESCED, "all_reduce", tensors, tensors, true};
        if (is_gloos(call, obstacle(options.reduceOp, tensors))) return from_gloo(gloo_->allreduce_coalesced(tensors, options));
        Operations operations;
        size_t bytes = 0;
        for (const at::Tensor &each : tensors) {
            bytes += each.nbytes();
            if (operations.empty() || bytes >= c::LEAST_NARROW_BYTES || each.dtype() != operations.back().inputs[0].dtype())
                operations.push_back({{c::ALL_REDUCE}}), bytes = each.nbytes();
            operations.back().inputs.push_back(each), operations.back().outputs.push_back(each);
        }
        for (Operation &each : operations) each.reducing(options.reduceOp);
        return start(call, options, std::move(operations));
    }

    WorkPointer reduce(Tensors &tensors, const c10d::ReduceOptions &options) override {
        const CallView call{Type::REDUCE, "reduce", tensors, tensors};
        if (is_gloos(call, tensors.size() > 1 ? SEVERAL : obstacle(options.reduceOp, tensors)))
            return from_gloo(gloo_->reduce(tensors, options));
        Operation operation{rooted(c::REDUCE, options.rootRank), tensors, options.rootRank == rank_ ? tensors : Tensors()};
        return start(call, options, one(std::move(operation.reducing(options.reduceOp))));
    }

    WorkPointer broadcast(Tensors &tensors, const c10d::BroadcastOptions &options) override {
        const CallView call{Type::BROADCAST, "broadcast", tensors, tensors};
        if (is_gloos(call)) return from_gloo(gloo_->broadcast(tensors, options));
        require(options.rootTensor >= 0 && options.rootTensor < (int64_t)tensors.size(), "rootTensor is ", options.rootTensor, ", of ",
                tensors.size(), " tensors.");
        Operation operation{rooted(c::BROADCAST, options.rootRank)};
        (options.rootRank == rank_ ? operation.inputs : operation.outputs).push_back(tensors[options.rootTensor]);
        return start_for_all(call, options, std::move(operation), options.rootTensor);
    }

    WorkPointer allgather(Lists &outputs, Tensors &inputs, const c10d::AllgatherOptions &options) override {
        const Tensors &first = outputs.empty() ? NONE : outputs[0];
        const CallView call{Type::ALLGATHER, "all_gather", inputs, first, true};
        if (is_gloos(call, inputs.size() == 1 && outputs.size() == 1 ? "" : SEVERAL))
            return from_gloo(gloo_->allgather(outputs, inputs, options));
        return start(call, options, one(gathering(first, true, inputs[0])));
    }

    // `outputs` has a list for each rank.
    WorkPointer allgather_coalesced(Lists &outputs, Tensors &inputs, const c10d::AllgatherOptions &options) override {
        const Tensors all = joined(outputs);
        const CallView call{Type::ALLGATHER_COALESCED, "all_gather", inputs, all, true};
        if (is_gloos(call)) return from_gloo(gloo_->allgather_coalesced(outputs, inputs, options));
        Operations operations;
        for (size_t i = 0; i < inputs.size(); i++) {
            Tensors parts;
            for (const Tensors &each : outputs) check_lengths(each.size(), inputs.size()), parts.push_back(each[i]);
            operations.push_back(gathering(parts, true, inputs[i]));
        }
        return start(call, options, std::move(operations));
    }

    WorkPointer ALL_GATHER_SINGLE(at::Tensor &output, at::Tensor &input, const c10d::AllgatherOptions &options) override {
        const Tensors inputs{input}, outputs{output};
        const CallView call{Type::_ALLGATHER_BASE, "all_gather", inputs, outputs, true, size_};
        return is_gloos(call) ? from_gloo(gloo_->ALL_GATHER_SINGLE(output, input, options))
                              : start(call, options, one(gathering(outputs, false, input)));
    }

    WorkPointer ALL_GATHER_SINGLE_COALESCED(Tensors &outputs, Tensors &inputs, const c10d::AllgatherOptions &options) override {
        const CallView call{Type::ALLGATHER_COALESCED, "all_gather", inputs, outputs, true};
        if (is_gloos(call)) return from_gloo(gloo_->ALL_GATHER_SINGLE_COALESCED(outputs, inputs, options));
        check_lengths(outputs.size(), inputs.size());
        Operations operations;
        for (size_t i = 0; i < inputs.size(); i++) operations.push_back(gathering({outputs[i]}, false, inputs[i]));
        return start(call, options, std::move(operations));
    }

    WorkPointer gather(Lists &outputs, Tensors &inputs, const c10d::GatherOptions &options) override {
        const Tensors all = joined(outputs);
        const CallView call{Type::GATHER, "gather", inputs, all, true};
        if (is_gloos(call, inputs.size() == 1 ? "" : SEVERAL)) return from_gloo(gloo_->gather(outputs, inputs, options));
        return start(call, options, one(with_root(c::GATHER, options.rootRank, all, true, inputs[0])));
    }

#if TORCH_MINOR >= 14
    WorkPointer gather_single(at::Tensor &output, at::Tensor &input, const c10d::GatherOptions &options) override {
        const Tensors inputs{input}, outputs = options.rootRank == rank_ ? Tensors{output} : NONE;
        const CallView call{Type::GATHER, "gather", inputs, outputs, true};
        if (is_gloos(call)) return from_gloo(gloo_->gather_single(output, input, options));
        return start(call, options, one(with_root(c::GATHER, options.rootRank, outputs, false, input)));
    }
#endif

    WorkPointer scatter(Tensors &outputs, Lists &inputs, const c10d::ScatterOptions &options) override {
        const Tensors all = joined(inputs);
        const CallView call{Type::SCATTER, "scatter", all, outputs};
        if (is_gloos(call, outputs.size() == 1 ? "" : SEVERAL)) return from_gloo(gloo_->scatter(outputs, inputs, options));
        return start(call, options, one(with_root(c::SCATTER, options.rootRank, all, true, outputs[0])));
    }

    WorkPointer reduce_scatter(Tensors &outputs, Lists &inputs, const c10d::ReduceScatterOptions &options) override {
        const Tensors all = joined(inputs);
        const CallView call{Type::REDUCE_SCATTER, "reduce_scatter", all, outputs, true};
        if (is_gloos(call, obstacle(options.reduceOp, outputs))) return from_gloo(gloo_->reduce_scatter(outputs, inputs, options));
        check_lengths(outputs.size(), inputs.size());
        Operations operations;
        for (size_t i = 0; i < inputs.size(); i++) operations.push_back(scattering_sum(outputs[i], inputs[i], true, options));
        return start(call, options, std::move(operations));
    }

    WorkPointer REDUCE_SCATTER_SINGLE(at::Tensor &output, at::Tensor &input, const c10d::ReduceScatterOptions &options) override {
        Tensors inputs{input}, outputs{output};
        return REDUCE_SCATTER_SINGLE_COALESCED(outputs, inputs, options);
    }

    WorkPointer REDUCE_SCATTER_SINGLE_COALESCED(Tensors &outputs, Tensors &inputs, const c10d::ReduceScatterOptions &options) override {
        const CallView call{Type::_REDUCE_SCATTER_BASE, "reduce_scatter", inputs, outputs, true};
        if (is_gloos(call, obstacle(options.reduceOp, outputs)))
            return from_gloo(gloo_->REDUCE_SCATTER_SINGLE_COALESCED(outputs, inputs, options));
        check_lengths(outputs.size(), inputs.size());
        Operations operations;
        for (size_t i = 0; i < inputs.size(); i++) operations.push_back(scattering_sum(outputs[i], {inputs[i]}, false, options));
        return start(call, options, std::move(operations));
    }

    WorkPointer alltoall(Tensors &outputs, Tensors &inputs, const c10d::AllToAllOptions &options) override {
        const CallView call{Type::ALLTOALL, "all_to_all", inputs, outputs, true};
        if (is_gloos(call)) return from_gloo(gloo_->alltoall(outputs, inputs, options));
        require(!inputs.empty(), "The list of inputs is empty.");
        Operation operation{{c::ALL_TO_ALL}, inputs, outputs, sizes_of(inputs, inputs[0], size_)};
        for (const long long each : sizes_of(outputs, inputs[0], size_)) operation.counts.push_back(each);
        return start(call, options, one(std::move(operation)));
    }

    WorkPointer ALL_TO_ALL_SINGLE(at::Tensor &output, at::Tensor &input, std::vector<int64_t> &received, std::vector<int64_t> &sent,
                                  const c10d::AllToAllOptions &options) override {
        const Tensors inputs{input}, outputs{output};
        const CallView call{Type::ALLTOALL_BASE, "all_to_all", inputs, outputs};
        if (is_gloos(call)) return from_gloo(gloo_->ALL_TO_ALL_SINGLE(output, input, received, sent, options));
        check_alike(output, input);
        Operation operation{{c::ALL_TO_ALL}, inputs, outputs};
        operation.counts.reserve(2 * size_);
        add_splits(operation.counts, input, sent, size_, "input"), add_splits(operation.counts, output, received, size_, "output");
        return start(call, options, one(std::move(operation)));
    }

    WorkPointer barrier(const c10d::BarrierOptions &options) override {
        const CallView call{Type::BARRIER, "barrier", NONE, NONE};
        if (is_gloos(call)) return gloo_->barrier(options);
        // Only gloo's own barrier waits for gloo's calls.
        const WorkPointer gloos = has_gloo_calls_.exchange(false) ? gloo_->barrier(options) : WorkPointer();
        return start_task(call, options, [group = group_.get(), gloos] {
            if (gloos) gloos->wait();
            group->communicator->barrier();
            // With gloo, what was sent before a barrier has arrived after it.
            while (group->transfers && group->transfers->advance()) continue;
        });
    }

    WorkPointer send(Tensors &tensors, int peer, int tag) override {
        const CallView call{Type::SEND, "send", tensors, NONE};
        return is_gloos(call, obstacle_to_transfer(tensors, tag, peer)) ? gloo_->send(tensors, peer, tag)
                                                                        : start_transfer(call, checked_rank(peer));
    }

    WorkPointer recv(Tensors &tensors, int peer, int tag) override {
        const CallView call{Type::RECV, "recv", tensors, NONE};
        return is_gloos(call, obstacle_to_transfer(tensors, tag, peer)) ? gloo_->recv(tensors, peer, tag)
                                                                        : start_transfer(call, checked_rank(peer));
    }

    WorkPointer recvAnysource(Tensors &tensors, int tag) override {
        const CallView call{Type::RECVANYSOURCE, "recvAnySource", tensors, NONE};
        const int peer = TransferWork::ANYONE;
        return is_gloos(call, obstacle_to_transfer(tensors, tag, peer)) ? gloo_->recvAnysource(tensors, tag) : start_transfer(call, peer);
    }

   private:
    static inline const Tensors NONE;

    static std::string obstacle(const c10d::ReduceOp &op, const Tensors &tensors) {
        require(!tensors.empty(), "The list of tensors is empty.");
        for (const at::Tensor &each : tensors)
            if (std::string why = obstacle_to(op, each.scalar_type()); !why.empty()) return why;
        return {};
    }

    const char *obstacle_to_transfer(const Tensors &tensors, int tag, int peer) const {
        if (tensors.size() != 1) return SEVERAL;
        if (!group_->transfers) return "the group is on several machines";
        return tag ? "it has a tag" : peer == rank_ ? "it is to the same rank" : "";
    }

    static void check_lengths(size_t outputs, size_t inputs) {
        require(outputs == inputs, "The lists of inputs and of outputs need the same length.");
    }

    static Tensors joined(const Lists &lists) {
        Tensors all;
        for (const Tensors &each : lists) all.insert(all.end(), each.begin(), each.end());
        return all;
    }

    static Operations one(Operation operation) {
        Operations operations;
        operations.push_back(std::move(operation));
        return operations;
    }

    Kind rooted(int collective, int64_t root) const { return {.collective = collective, .root = checked_rank(root)}; }

    Operation gathering(const Tensors &whole, bool is_list, const at::Tensor &own) const {
        return {{c::ALL_GATHER}, {own}, whole, parts_of(whole, is_list, own, rank_, size_)};
    }

    // A gather or a scatter. Only the root has the `whole`.
    Operation with_root(int collective, int64_t root, const Tensors &whole, bool is_list, const at::Tensor &own) const {
        Operation operation{rooted(collective, root), {own}, root == rank_ ? whole : NONE, std::vector<long long>(size_, own.nbytes())};
        require(root != rank_ || parts_of(whole, is_list, own, rank_, size_) == operation.counts,
                "The tensors of a gather or a scatter need one size.");
        if (collective == c::SCATTER) operation.inputs.swap(operation.outputs);
        return operation;
    }

    // gloo copies the input when it is called, so scripts overwrite theirs before they wait.
    Operation scattering_sum(const at::Tensor &own, const Tensors &whole, bool is_list, const c10d::ReduceScatterOptions &options) const {
        Operation operation{{c::REDUCE_SCATTER}, whole, {own}, parts_of(whole, is_list, own, rank_, size_)};
        for (size_t i = 0; options.asyncOp && i < whole.size(); i++) {
            BelowAutograd guard;
            operation.inputs[i] = whole[i].clone(at::MemoryFormat::Contiguous);
        }
        return std::move(operation.reducing(options.reduceOp));
    }

    // The operation is on the tensor at this position, and all the call's tensors get its result.
    template <typename CallOptions>
    WorkPointer start_for_all(const CallView &call, const CallOptions &options, Operation operation, size_t position) {
        if (call.inputs.size() == 1) return start(call, options, one(std::move(operation)));
        for (const at::Tensor &each : call.inputs)
            check_alike(each, call.inputs[0]),
                require(each.sizes() == call.inputs[0].sizes(), "The tensors of one rank need the same shape.");
        return start_task(call, options, [group = group_.get(), operation, tensors = call.inputs, position] {
            group->runner.run_for_all(operation, tensors[position], tensors);
        });
    }
};

} // namespace topocomm
