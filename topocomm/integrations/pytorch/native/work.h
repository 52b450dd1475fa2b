// What a call returns. As with gloo, it is complete only once its future's callbacks have run.
#pragma once

#include <ATen/record_function.h>

#include <torch/csrc/profiler/orchestration/observer.h>

#include <torch/csrc/distributed/c10d/Work.hpp>

#include "buffer.h"

namespace topocomm {

class Work : public c10d::Work {
   public:
    // The profiler calls it `backend`:`name`. The value of its future is `results`, or their one tensor in so many `chunks`.
    Work(int rank, c10d::OpType type, const std::string &backend, const char *name, const Tensors &inputs, Tensors results, int chunks = 0)
        : c10d::Work(rank, type, name && at::hasCallbacks() ? (backend + ':' + name).c_str() : nullptr,
                     at::hasCallbacks() ? std::optional(inputs) : std::nullopt),
          results_(std::move(results)),
          chunks_(chunks) {}

    Tensors result() override {
        TORCH_CHECK(isCompleted(), "Work needs to be completed before calling result(). Should call wait() before result().");
        return values();
    }

    // It is made on demand, as most calls are only waited for.
    c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
        std::unique_lock lock(mutex_);
        if (future_) return future_;
        future_ = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::create(c10::TensorType::get()));
        const bool has_ended = has_ended_;
        lock.unlock();
        if (has_ended) complete_future();
        return future_;
    }

    // Whether its future has callbacks, or may be running them. torch has no method that tells.
    bool has_callbacks() {
        std::lock_guard lock(mutex_);
        if (!future_) return false;
        std::lock_guard future_lock(future_->mutex_);
        return future_->completed() || !future_->callbacks_.empty();
    }

    void end(std::exception_ptr error) {
        std::unique_lock lock(mutex_);
        const bool has_future = future_.defined();
        has_ended_ = true, error_ = error;
        lock.unlock();
        if (has_future) complete_future();
        // A profiler that has stopped has freed the event that this would write to.
        if (profiler_ && !profiler_->handle_) recordFunctionEndCallback_ = nullptr;
        finish(error);
    }

   private:
    Tensors values() const { return chunks_ && results_[0].dim() ? results_[0].chunk(chunks_) : results_; }
    void complete_future() { error_ ? future_->setError(error_) : future_->markCompleted(values()); }

    const Tensors results_;
    const int chunks_;
    // The callback keeps it alive.
    using Profiler = torch::profiler::impl::ProfilerStateBase;
    const Profiler *const profiler_ =
        recordFunctionEndCallback_ ? static_cast<Profiler *>(c10::ThreadLocalDebugInfo::get(c10::DebugInfoKind::PROFILER_STATE)) : nullptr;
    bool has_ended_ = false;
    std::exception_ptr error_;
    c10::intrusive_ptr<c10::ivalue::Future> future_;
};

// All blocking calls return this one. Making a work and its Python object would cost as much as a small call does.
class Completed : public Work {
   public:
    Completed() : Work(-1, c10d::OpType::UNKNOWN, {}, nullptr, {}, {}) { end(nullptr); }
    bool wait(std::chrono::milliseconds) override { return true; }

    static const c10::intrusive_ptr<c10d::Work> &shared() {
        static const auto &one = *new c10::intrusive_ptr<c10d::Work>(c10::make_intrusive<Completed>());
        return one;
    }
};

// The calls between startCoalescing and endCoalescing.
class Batch : public c10d::Work {
   public:
    bool isCompleted() override {
        return std::ranges::all_of(works, [](auto &each) { return each->isCompleted(); });
    }
    bool wait(std::chrono::milliseconds timeout) override {
        return std::ranges::all_of(works, [&](auto &each) { return each->wait(timeout); });
    }

    std::vector<c10::intrusive_ptr<c10d::Work>> works;
};

} // namespace topocomm
