// Moves, selections and logic, which care only for the width of their type.
#include "lanes.h"

namespace {

Step pack_or_unpack(const Instruction& in, int bits) {
  bool packs = in.operands[1].regs.size() > 1;
  auto parts = in.operands[packs].regs;
  Reg whole = in.reg(!packs);
  int width = bits / parts.size();
  u64 ones = (1ull << width) - 1;
  if (bits == 32 && parts.size() == 2)
    return [=](Warp& warp, Mask lanes) {
      u32 low[LANES], high[LANES], *a = warp[parts[0]], *b = warp[parts[1]], *both = warp[whole];
      if (packs) {
        for (int lane = 0; lane < LANES; lane++) low[lane] = (a[lane] & 0xffff) | b[lane] << 16;
        return blend(both, low, lanes);
      }
      for (int lane = 0; lane < LANES; lane++) low[lane] = both[lane] & 0xffff, high[lane] = both[lane] >> 16;
      blend(a, low, lanes), blend(b, high, lanes);
    };
  return [=](Warp& warp, Mask lanes) {
    each_lane(lanes, [&](int lane) {
      u64 value = packs ? 0 : warp.value(whole, lane);
      for (size_t i = 0; i < parts.size(); i++)
        if (packs)
          value |= (warp.value(parts[i], lane) & ones) << (i * width);
        else
          warp.set(parts[i], lane, value >> (i * width) & ones);
      if (packs) warp.set(whole, lane, value);
    });
  };
}

u32 permute(u32 a, u32 b, u32 selectors) {
  u32 result = 0;
  for (int i = 0; i < 4; i++) {
    u32 selector = selectors >> 4 * i, byte = (selector & 4 ? b : a) >> 8 * (selector & 3) & 0xff;
    result |= (selector & 8 ? (byte >> 7) * 0xff : byte) << 8 * i;
  }
  return result;
}

u32 look_up(u32 a, u32 b, u32 c, u32 table) {
  u32 result = 0;
  for (int row = 0; row < 8; row++)
    result |= -(table >> row & 1) & (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
  return result;
}

template <class T>
Step of_width(Instruction& in) {
  auto& name = in.name;
  if (name == "mov") return lanewise<T, T>(in, [](T a) { return a; });
  if (name == "selp") return lanewise<T, T, T, u32>(in, [](T a, T b, u32 p) { return p & 1 ? a : b; });
  if (name == "and") return lanewise<T, T, T>(in, [](T a, T b) { return a & b; });
  if (name == "or") return lanewise<T, T, T>(in, [](T a, T b) { return a | b; });
  if (name == "xor") return lanewise<T, T, T>(in, [](T a, T b) { return a ^ b; });
  if (name == "not") return lanewise<T, T>(in, [](T a) { return ~a; });
  if (name == "popc") return lanewise<u32, T>(in, [](T a) { return std::popcount(a); });
  if (name == "clz") return lanewise<u32, T>(in, [](T a) { return std::countl_zero(a); });
  if (name == "brev")
    return lanewise<T, T>(in, [](T a) {
      T reversed = 0;
      for (size_t bit = 0; bit < sizeof(T) * 8; bit++) reversed = reversed << 1 | (a >> bit & 1);
      return reversed;
    });
  if (name == "bfi")
    return lanewise<T, T, T, u8, u8>(in, [](T field, T into, u32 start, u32 length) {
      constexpr u32 BITS = sizeof(T) * 8;
      if (start >= BITS) return into;
      T ones = (length >= BITS ? ~T(0) : (T(1) << length) - 1) << start;
      return (into & ~ones) | (field << start & ones);
    });
  return {};
}

}  // namespace

// Only the lowest bit of a predicate means anything.
Step decode_bits(Instruction& in) {
  int bits = in.take_type().bits;
  if (in.name == "mov" && in.operands[0].regs.size() + in.operands[1].regs.size() > 2)
    return pack_or_unpack(in, bits);
  if (in.name == "prmt")
    return lanewise<u32, u32, u32, u32>(in, [](u32 a, u32 b, u32 c) { return permute(a, b, c); });
  if (in.name == "lop3")
    return lanewise<u32, u32, u32, u32, u32>(in,
                                             [](u32 a, u32 b, u32 c, u32 t) { return look_up(a, b, c, t); });
  if (in.name == "shf") {
    bool left = in.take_any({"l", "r"}) == "l", clamps = in.take_any({"clamp", "wrap"}) == "clamp";
    return lanewise<u32, u32, u32, u32>(in, [=](u32 low, u32 high, u32 count) {
      u64 both = u64(high) << 32 | low;
      count = clamps ? std::min(count, 32u) : count & 31;
      return left ? both << count >> 32 : both >> count;
    });
  }
  return bits == 64 ? of_width<u64>(in) : of_width<u32>(in);
}
