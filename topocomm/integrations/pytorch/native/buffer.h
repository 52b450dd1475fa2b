// Tensors as one array for the core: in place where their memory allows that, and otherwise by way of a copy.
#pragma once

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>

#include "communicator.h"

namespace topocomm {

using Tensors = std::vector<at::Tensor>;

// Whether its values are what its memory holds. torch makes sure of that, except in a list of lists.
inline bool is_plain(const at::Tensor &tensor) {
    return tensor.has_storage() && !tensor.is_neg() && !tensor.is_conj() && !tensor.key_set().has(c10::DispatchKey::Python) &&
           !tensor.key_set().has(c10::DispatchKey::Functionalize);
}

inline bool is_dense(const at::Tensor &tensor) { return is_plain(tensor) && tensor.is_contiguous(); }

// For a call that outlasts its caller: keeps the memory, whatever is assigned to the tensor's `data` meanwhile.
inline void hold_memory(Tensors &tensors) {
    for (at::Tensor &each : tensors)
        if (is_plain(each)) each = each.tensor_data();
}

// Keeps autograd and inference mode out of our own copies, as they are out of gloo's threads.
using BelowAutograd = at::AutoDispatchBelowADInplaceOrView;

// Memory for copies. A group keeps it between calls unless it is large, as fresh pages cost more than the copy does.
class Scratch {
   public:
    char *take(long long bytes) {
        if (bytes > bytes_) memory_ = c10::GetAllocator(at::kCPU)->allocate(bytes), bytes_ = bytes;
        return static_cast<char *>(memory_.get());
    }

    void end_call() {
        if (bytes_ > 64 << 20) memory_.clear(), bytes_ = 0;
    }

   private:
    c10::DataPtr memory_;
    long long bytes_ = 0;
};

class Buffer {
   public:
    // With `are_parts`, each tensor belongs to one rank, and the core can take them where they are.
    Buffer(const Tensors &tensors, bool is_written, bool are_parts, int itemsize) : tensors_(tensors) {
        is_in_place = tensors.size() <= 1 || are_parts;
        for (const at::Tensor &each : tensors) {
            require(!is_plain(each) || !each.numel() || each.storage().nbytes(),
                    "A tensor has no memory, as its storage has been resized to 0.");
            char *start = !each.numel() || !is_dense(each) ? nullptr : (char *)(is_written ? each.data_ptr() : each.const_data_ptr());
            if (!address) address = start;
            is_in_place &= !each.numel() || (start && (start - address) % itemsize == 0);
            bytes += each.nbytes(), parts.push_back({start, (long long)each.nbytes()});
        }
        for (size_t i = 0; tensors.size() > 1 && i < parts.size(); i++) {
            starts_.push_back(parts[i].bytes ? (parts[i].start - address) / itemsize : 0);
            for (size_t j = 0; is_written && j < i; j++) is_in_place &= !parts[i].overlaps(parts[j]);
        }
    }

    const long long *starts() const { return is_in_place && !starts_.empty() ? starts_.data() : nullptr; }

    void stage_in(Scratch &scratch) { is_in_place = false, address = scratch.take(bytes); }
    void read() const { copy(false); }
    void write() const { copy(true); }

    struct Part {
        char *start; // Null unless it is dense.
        long long bytes;

        bool overlaps(const Part &other) const {
            return start && other.start && start < other.start + other.bytes && other.start < start + bytes;
        }
    };

    c10::SmallVector<Part, 8> parts;
    char *address = nullptr;
    long long bytes = 0;
    bool is_in_place;

   private:
    void copy(bool writes) const {
        char *place = address;
        for (size_t i = 0; i < parts.size(); place += parts[i++].bytes) {
            if (parts[i].start) {
                std::memcpy(writes ? parts[i].start : place, writes ? place : parts[i].start, parts[i].bytes);
            } else if (parts[i].bytes) {
                BelowAutograd guard;
                const at::Tensor staged = at::from_blob(place, tensors_[i].sizes(), at::TensorOptions(tensors_[i].scalar_type()));
                writes ? tensors_[i].copy_(staged) : staged.copy_(tensors_[i]);
            }
        }
    }

    const Tensors &tensors_;
    c10::SmallVector<long long, 8> starts_;
};

} // namespace topocomm
