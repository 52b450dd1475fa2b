// One collective on tensors. Making one checks this rank's arguments, and moves nothing.
//
// Calls that only move data count in bytes, since gloo compares no types between ranks.
#pragma once

#include <torch/csrc/distributed/c10d/Types.hpp>

#include "buffer.h"

namespace topocomm {

// As NumPy names it. Null for a type that topocomm can only copy.
inline const char *name_of(at::ScalarType type) {
    using enum at::ScalarType;
    static const std::pair<at::ScalarType, const char *> names[] = {{Float, "float32"},
                                                                    {BFloat16, "bfloat16"},
                                                                    {Half, "float16"},
                                                                    {Double, "float64"},
                                                                    {Long, "int64"},
                                                                    {Int, "int32"},
                                                                    {Short, "int16"},
                                                                    {Char, "int8"},
                                                                    {Byte, "uint8"},
                                                                    {Bool, "bool"},
                                                                    {UInt16, "uint16"},
                                                                    {UInt32, "uint32"},
                                                                    {UInt64, "uint64"},
                                                                    {ComplexFloat, "complex64"},
                                                                    {ComplexDouble, "complex128"}};
    for (const auto &[each, name] : names)
        if (each == type) return name;
    return nullptr;
}

// Why gloo must make this reduction, or nothing. It goes only by what the ranks have in common.
inline std::string obstacle_to(const c10d::ReduceOp &op, at::ScalarType type) {
    using enum c10d::ReduceOp::RedOpType;
    static const char *const names[] = {"SUM", "AVG", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR", "PREMUL_SUM"};
    const bool scales = op.op_ == AVG || op.op_ == PREMUL_SUM;
    if (name_of(type) && (op.op_ == SUM || (!at::isComplexType(type) && (scales ? at::isFloatingType(type) : op.op_ <= MAX)))) return {};
    return c10::str("topocomm has no ", op.op_ <= PREMUL_SUM ? names[op.op_] : "such op", " of torch.",
                    name_of(type) ?: c10::toString(type));
}

struct Operation {
    Kind kind;
    Tensors inputs, outputs;
    // The elements of each rank's part, unless there is one segment. For an all-to-all, the bytes that this rank sends to
    // each, and then those that it expects of each.
    std::vector<long long> counts;
    c10::intrusive_ptr<c10d::NCCLPreMulSumSupplement> factor;

    Operation &reducing(const c10d::ReduceOp &op) {
        static const char *const names[] = {"sum", "avg", "prod", "min", "max"};
        const bool is_premultiplied = op.op_ == c10d::ReduceOp::PREMUL_SUM;
        kind.op = names[is_premultiplied ? 0 : op.op_], kind.type = name_of(inputs[0].scalar_type()),
        kind.itemsize = inputs[0].element_size();
        for (long long &each : counts) each /= kind.itemsize;
        if (is_premultiplied) factor = c10::dynamic_intrusive_pointer_cast<c10d::NCCLPreMulSumSupplement>(op.supplement_);
        require(!is_premultiplied || factor, "PREMUL_SUM has no factor.");
        return *this;
    }
};

inline void check_alike(const at::Tensor &one, const at::Tensor &other) {
    require(one.dtype() == other.dtype(), "One tensor is of ", one.dtype(), ", and another of ", other.dtype(), ".");
}

// The bytes of each tensor of a list that has one for each rank.
inline std::vector<long long> sizes_of(const Tensors &list, const at::Tensor &like, size_t ranks) {
    require(list.size() == ranks, "A list has ", list.size(), " tensors, but the group has ", ranks, " ranks.");
    std::vector<long long> sizes;
    for (const at::Tensor &each : list) check_alike(each, like), sizes.push_back(each.nbytes());
    return sizes;
}

// The bytes of each rank's part of `whole`, which is a list with a tensor for each, or else one tensor for all.
inline std::vector<long long> parts_of(const Tensors &whole, bool is_list, const at::Tensor &own, int rank, int ranks) {
    std::vector<long long> sizes = is_list ? sizes_of(whole, own, ranks) : std::vector<long long>(ranks, own.nbytes());
    const at::Tensor &other = whole[is_list ? rank : 0];
    check_alike(other, own);
    require(other.numel() == own.numel() * (is_list ? 1 : ranks), "This rank's tensor has ", own.numel(), " elements, but ",
            is_list ? "its part of the list" : "the tensor for all the ranks", " has ", other.numel(), ".");
    return sizes;
}

// Adds the bytes of a tensor that belong to each rank.
inline void add_splits(std::vector<long long> &sizes, const at::Tensor &tensor, const std::vector<int64_t> &rows, int ranks,
                       const char *role) {
    const int64_t length = tensor.dim() ? tensor.size(0) : 1, row_bytes = tensor.nbytes() / std::max<int64_t>(1, length);
    bool fits = rows.empty() || (int)rows.size() == ranks;
    int64_t total = 0;
    for (int i = 0; fits && i < ranks; i++) {
        const int64_t count = rows.empty() ? length / ranks : rows[i];
        fits = count >= 0 && count <= length, total += count, sizes.push_back(fits ? count * row_bytes : 0);
    }
    require(fits && total == length, "The ", role, " has ", length, " rows, which do not split into ", c10::IntArrayRef(rows), " for ",
            ranks, " ranks.");
}

} // namespace topocomm
