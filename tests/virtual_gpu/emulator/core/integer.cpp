// Integer arithmetic. The core is built with -fwrapv, so signed overflow wraps.
#include "lanes.h"

namespace {

// add, sub and mad that take the carry flag in (addc, subc, madc), or set it (.cc), or both.
template <class T, class Wide>
Step with_carry(Instruction& in) {
  constexpr u32 BITS = sizeof(T) * 8;
  bool takes = in.name.ends_with("c"), sets = in.take("cc");
  bool subtracts = in.name.starts_with("sub"), multiplies = in.name.starts_with("mad");
  u32 product_shift = in.take_any({"lo", "hi"}) == "hi" ? BITS : 0;
  return [=, to = in.reg(0), a = in.reg(1), b = in.reg(2), last = in.reg(in.operands.size() - 1)](
             Warp& warp, Mask lanes) {
    using Bits = std::make_unsigned_t<T>;
    each_lane(lanes, [&](int lane) {
      T first = warp.value(a, lane);
      if (multiplies) first = Wide(first) * T(warp.value(b, lane)) >> product_shift;
      Wide second = Wide(Bits(warp.value(last, lane))) + (takes ? warp.carries >> lane & 1 : 0);
      Wide total = subtracts ? Bits(first) - second : Bits(first) + second;
      warp.set(to, lane, Bits(total));
      if (sets) warp.carries = (warp.carries & ~(1u << lane)) | u32(total >> BITS & 1) << lane;
    });
  };
}

template <class T, class Wide>
Step of_type(Instruction& in) {
  constexpr u32 BITS = sizeof(T) * 8;
  auto& name = in.name;
  if (name == "addc" || name == "subc" || name == "madc" || in.has("cc")) return with_carry<T, Wide>(in);
  if (name == "add") return lanewise<T, T, T>(in, [](T a, T b) { return a + b; });
  if (name == "sub") return lanewise<T, T, T>(in, [](T a, T b) { return a - b; });
  if (name == "neg") return lanewise<T, T>(in, [](T a) { return -a; });
  if (name == "abs") return lanewise<T, T>(in, [](T a) { return a < 0 ? -a : a; });
  if (name == "min" || name == "max") {
    bool relu = in.take("relu"), is_min = name == "min";
    return lanewise<T, T, T>(in, [=](T a, T b) {
      T chosen = (a < b) == is_min ? a : b;
      return relu && chosen < 0 ? 0 : chosen;
    });
  }
  if (name == "div") return lanewise<T, T, T>(in, [](T a, T b) { return b ? T(Wide(a) / b) : T(-1); });
  if (name == "rem") return lanewise<T, T, T>(in, [](T a, T b) { return b ? T(Wide(a) % b) : T(-1); });
  if (name == "shl") return lanewise<T, T, u32>(in, [](T a, u32 n) { return n < BITS ? a << n : 0; });
  if (name == "shr")
    return lanewise<T, T, u32>(in, [](T a, u32 n) { return n < BITS ? T(a >> n) : T(a < 0 ? -1 : 0); });
  if (name == "setp")
    return lanewise<u32, T, T>(
        in, [outcomes = take_comparison(in)](T a, T b) { return compare(outcomes, a, b); });
  if (name == "bfe")
    return lanewise<T, T, u8, u8>(in, [](T a, u32 start, u32 length) {
      if (!length) return T(0);
      u32 end = std::min(start + length, +BITS);
      if (start >= BITS) return T(a < 0 ? -1 : 0);
      return T(T(a << (BITS - end)) >> (BITS - end + start));
    });
  if (name == "bfind")
    return lanewise<u32, T>(in, [from_the_top = in.take("shiftamt")](T a) {
      u32 zeros = std::countl_zero(std::make_unsigned_t<T>(a < 0 ? ~a : a));
      return zeros == BITS ? ~0u : from_the_top ? zeros : BITS - 1 - zeros;
    });
  if (name != "mul" && name != "mad") return {};
  auto part = in.take_any({"lo", "hi", "wide"});
  if (name == "mul" && part == "lo") return lanewise<T, T, T>(in, [](T a, T b) { return a * b; });
  if (name == "mul" && part == "hi")
    return lanewise<T, T, T>(in, [](T a, T b) { return Wide(a) * b >> BITS; });
  if (part == "lo") return lanewise<T, T, T, T>(in, [](T a, T b, T c) { return a * b + c; });
  if (part == "hi") return lanewise<T, T, T, T>(in, [](T a, T b, T c) { return (Wide(a) * b >> BITS) + c; });
  if constexpr (BITS < 64) {
    if (name == "mul") return lanewise<Wide, T, T>(in, [](T a, T b) { return Wide(a) * b; });
    return lanewise<Wide, T, T, Wide>(in, [](T a, T b, Wide c) { return Wide(a) * b + c; });
  }
  return {};
}

template <class T>
Step of_pairs(Instruction& in) {
  auto on_each = [&](auto op) {
    return lanewise<u32, u32, u32>(in, [op](u32 a, u32 b) {
      return u32(u16(op(T(a), T(b)))) | u32(u16(op(T(a >> 16), T(b >> 16)))) << 16;
    });
  };
  if (in.name == "add") return on_each([](T a, T b) { return a + b; });
  if (in.name == "min") return on_each([](T a, T b) { return std::min(a, b); });
  if (in.name == "max") return on_each([](T a, T b) { return std::max(a, b); });
  return {};
}

}  // namespace

Step decode_integer(Instruction& in) {
  Type type = in.take_type();
  if (!type.is_integer()) return {};
  if (type.name.ends_with("x2")) return type.is_signed() ? of_pairs<i16>(in) : of_pairs<u16>(in);
  if (type.bits == 16) return type.is_signed() ? of_type<i16, i32>(in) : of_type<u16, u32>(in);
  if (type.bits == 32) return type.is_signed() ? of_type<i32, i64>(in) : of_type<u32, u64>(in);
  if (type.bits == 64)
    return type.is_signed() ? of_type<i64, __int128>(in) : of_type<u64, unsigned __int128>(in);
  return {};
}
