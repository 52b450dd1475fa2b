#include "nccl/reduction.h"

#include <cmath>
#include <cstring>

#include "../ptx/arithmetic.h"

namespace vgpu::nccl {
namespace {

using ptx::bf16, ptx::f16, ptx::f32, ptx::f64, ptx::s32, ptx::s64, ptx::s8, ptx::u16;
using ptx::encode, ptx::Float, ptx::kNone, ptx::op_add, ptx::op_div, ptx::op_max, ptx::op_min, ptx::op_mul;

// An 8-bit float. Conversions to it saturate at `Largest`, the code of its largest number.
template <int FractionBits, u8 Largest>
struct Float8 {
  static double value_of(u64 bits) {
    int code = bits & 0x7f, exponent = code >> FractionBits, fraction = code - (exponent << FractionBits);
    int bias = (1 << (6 - FractionBits)) - 1;
    double magnitude = code > Largest ? (fraction ? NAN : INFINITY)
                                      : std::ldexp(fraction + (exponent ? 1 << FractionBits : 0), std::max(exponent, 1) - bias - FractionBits);
    return bits & 0x80 ? -magnitude : magnitude;
  }

  static u64 nearest_to(double value) {
    if (std::isnan(value)) return 0x7f;
    u64 code = 0;
    for (; code < Largest; ++code) {
      double midpoint = (value_of(code) + value_of(code + 1)) / 2;
      if (std::abs(value) < midpoint || (std::abs(value) == midpoint && code % 2 == 0)) break;
    }
    return code | (std::signbit(value) ? 0x80 : 0);
  }
};

template <class T> concept Tiny = requires { T::nearest_to(0); };

template <class T>
u64 combine(ncclRedOp_t op, u64 a, u64 b) {
  if constexpr (Tiny<T>) {
    double x = T::value_of(a), y = T::value_of(b);
    return T::nearest_to(op == ncclProd ? x * y : op == ncclMax ? std::fmax(x, y) : op == ncclMin ? std::fmin(x, y) : x + y);
  } else {
    return op == ncclProd  ? op_mul<T, kNone>(a, b)
           : op == ncclMax ? op_max<T, kNone>(a, b)
           : op == ncclMin ? op_min<T, kNone>(a, b)
                           : op_add<T, kNone>(a, b);
  }
}

template <class T, class Bits>
void reduce_as(const Reduction &reduction, char *result, const char *input, const char *received, u64 count) {
  auto [type, op, ranks, is_last, factor] = reduction;
  auto element = [](const char *bytes, u64 index) {
    Bits bits;
    std::memcpy(&bits, bytes + index * sizeof bits, sizeof bits);
    return bits;
  };
  u64 scale = 0;
  if constexpr (Tiny<T>) scale = T::nearest_to(1.0 / ranks);
  else if constexpr (Float<T>) scale = encode<T, kNone>(1.0 / ranks);
  for (u64 index = 0; index < count; ++index) {
    Bits value = element(input, index);
    if (op == ncclAvg && scale) value = combine<T>(ncclProd, value, scale);
    if (factor) value = combine<T>(ncclProd, value, *factor);
    if (received) value = combine<T>(op, element(received, index), value);
    if constexpr (std::is_integral_v<T>) value = op == ncclAvg && is_last ? op_div<T, kNone>(value, ranks) : value;
    std::memcpy(result + index * sizeof value, &value, sizeof value);
  }
}

}  // namespace

void Reduction::apply(char *result, const char *input, const char *received, uint64_t count) const {
  static constexpr decltype(&reduce_as<u8, u8>) kByType[ncclNumTypes] = {
      reduce_as<s8, u8>,   reduce_as<u8, u8>,    reduce_as<s32, u32>,             reduce_as<u32, u32>,
      reduce_as<s64, u64>, reduce_as<u64, u64>,  reduce_as<f16, u16>,             reduce_as<f32, u32>,
      reduce_as<f64, u64>, reduce_as<bf16, u16>, reduce_as<Float8<3, 0x7e>, u8>, reduce_as<Float8<2, 0x7b>, u8>};
  if (!received && op != ncclAvg && !factor) std::memcpy(result, input, count * size_of(type));
  else kByType[type](*this, result, input, received, count);
}

}  // namespace vgpu::nccl
