// The half of the back end that sends a call to topocomm or to gloo, and passes on to gloo all that is no collective.
//
// Every rank must route a call alike, so that goes only by what they have in common: the operation, the op and the type.
#pragma once

#include "group.h"

namespace topocomm {

using WorkPointer = c10::intrusive_ptr<c10d::Work>;
using BackendPointer = c10::intrusive_ptr<c10d::Backend>;

// A call, as the profiler, the summary and its future see it.
struct CallView {
    c10d::OpType type;
    const char *name;
    const Tensors &inputs, &outputs;
    // gloo writes the outputs by copying, which autograd notices.
    bool bumps_versions = false;
    int chunks = 0;
};

class Router : public c10d::Backend {
   public:
    // The profiler calls it `title`.
    Router(BackendPointer gloo, int number, std::string title, c10::intrusive_ptr<Options> options)
        : Backend(gloo->getRank(), gloo->getSize()),
          gloo_(std::move(gloo)),
          group_(Group::open(number, std::move(options))),
          title_(std::move(title)) {
        pg_uid_ = gloo_->getGroupUid(), pg_desc_ = gloo_->getGroupDesc(), bound_device_id_ = gloo_->getBoundDeviceId();
    }

    ~Router() override {
        WithoutGil released;
        const auto end = c10::make_scope_exit([&] { gloo_.reset(); });
        try {
            group_->release();
        } catch (const std::exception &error) {
            TORCH_WARN(error.what());
        }
    }

    const BackendPointer &gloo() const { return gloo_; }
    void set_timeout(std::chrono::milliseconds timeout) { group_->options->timeout = timeout; }

    const std::string getBackendName() const override { return gloo_->getBackendName(); }
    void enableCollectivesTiming() override { gloo_->enableCollectivesTiming(); }
    uint64_t getSequenceNumberForGroup() override { return gloo_->getSequenceNumberForGroup(); }
    void setSequenceNumberForGroup() override { gloo_->setSequenceNumberForGroup(); }
    c10d::ErrorType getError() override { return gloo_->getError(); }
    void shutdown() override { group_->shut_down(), gloo_->shutdown(); }
    void abort() override { group_->close(), gloo_->abort(); }
    void startCoalescing() override { batch_ = c10::make_intrusive<Batch>(); }
    WorkPointer endCoalescing() override { return batch_ ? std::move(batch_) : c10::make_intrusive<Batch>(); }

    void monitoredBarrier(const c10d::BarrierOptions &options, bool waits_for_all) override {
        note_for_gloo("monitored_barrier", {}, "only gloo has it");
        gloo_->monitoredBarrier(options, waits_for_all);
    }

#if TORCH_MINOR >= 9
    bool supportsSplitting() const override { return gloo_->supportsSplitting(); }
    c10::intrusive_ptr<Options> getBackendOptions() override { return gloo_->getBackendOptions(); }
    void setTimeout(std::chrono::milliseconds timeout) override { gloo_->setTimeout(timeout), set_timeout(timeout); }

    // These stay gloo's, as torch enters them under that type.
    BackendPointer split(const c10::intrusive_ptr<c10d::Store> &store, const std::vector<int> &ranks,
                         const c10::intrusive_ptr<Options> &options) override {
        return gloo_->split(store, ranks, options);
    }

    BackendPointer merge(const c10::intrusive_ptr<c10d::Store> &store, const c10::intrusive_ptr<Options> &options, const int &rank,
                         const int &size) override {
        return gloo_->merge(store, options, rank, size);
    }
#endif

   protected:
    static constexpr const char *SEVERAL = "it has several tensors for one rank";

    // Whether gloo must make the call, for this reason or for its tensors. It is then counted.
    bool is_gloos(const CallView &call, std::string why = {}, bool may_be_sparse = false) {
        if (group_->is_inherited()) fail("This process group belongs to the parent process. A forked child must not use it.");
        for (const Tensors *tensors : {&call.inputs, &call.outputs})
            for (const at::Tensor &each : *tensors)
                if (!each.is_cpu())
                    why = "it is not on the CPU";
                else if (each.layout() != at::kStrided && !(may_be_sparse && each.is_sparse()))
                    why = "it is not dense";
        if (why.empty() && group_->is_open()) return false;
        note_for_gloo(call.name, call.inputs, why);
        return true;
    }

    // For a collective that gloo has accepted. Also for a blocking one, as another rank may make it asynchronously.
    WorkPointer from_gloo(WorkPointer work) {
        has_gloo_calls_ = true;
        return work;
    }

    using Operations = c10::SmallVector<Operation, 1>;

    template <typename CallOptions>
    WorkPointer start(const CallView &call, const CallOptions &options, Operations operations) {
        const auto hold = [](Operations &held) {
            for (Operation &each : held) hold_memory(each.inputs), hold_memory(each.outputs);
        };
        if (options.asyncOp) hold(operations);
        return start_task(call, options, [group = group_.get(), operations = std::move(operations)] {
            for (const Operation &each : operations) group->runner.run(each);
        });
    }

    template <typename CallOptions, typename Task>
    WorkPointer start_task(const CallView &call, const CallOptions &options, Task task) {
        for (const at::Tensor &each : call.outputs)
            if (call.bumps_versions && !each.is_inference()) each.unsafeGetTensorImpl()->bump_version();
        const double seconds = group_->seconds(options.timeout);
        // The profiler needs a work of its own for each call.
        if (!options.asyncOp && !at::hasCallbacks() && group_->queue->run_now(seconds, task)) return Completed::shared();
        auto work = c10::make_intrusive<QueuedWork>(rank_, call.type, title_, call.name, call.inputs, call.outputs, call.chunks);
        work->turn.seconds = seconds, work->task = [group = group_, task = std::move(task)] { task(); };
        group_->queue->push(work);
        return in_batch(std::move(work));
    }

    WorkPointer start_transfer(const CallView &call, int peer) {
        auto work = c10::make_intrusive<TransferWork>(rank_, call.type, title_, call.name, call.inputs, call.inputs);
        work->is_send = call.type == c10d::OpType::SEND, work->tensors = call.inputs;
        group_->transfers->start(work, peer);
        return in_batch(std::move(work));
    }

    int checked_rank(int64_t rank) const {
        require(rank >= 0 && rank < size_, "There is no rank ", rank, " in a group of ", size_, ".");
        return rank;
    }

    BackendPointer gloo_;
    const std::shared_ptr<Group> group_;
    const std::string title_;
    std::atomic<bool> has_gloo_calls_ = false; // Since the last barrier.

   private:
    WorkPointer in_batch(WorkPointer work) {
        if (batch_) batch_->works.push_back(work);
        return work;
    }

    void note_for_gloo(const char *name, const Tensors &tensors, const std::string &why) {
        if (!group_->is_open()) return;
        long long bytes = 0;
        for (const at::Tensor &each : tensors) bytes += each.numel() * each.element_size();
        const char *type = tensors.empty() ? "" : name_of(tensors[0].scalar_type()) ?: c10::toString(tensors[0].scalar_type());
        group_->communicator->note(name, -1, why, type, bytes, nanoseconds_now());
    }

    c10::intrusive_ptr<Batch> batch_;
};

} // namespace topocomm
