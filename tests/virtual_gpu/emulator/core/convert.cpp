// cvt, between any two types of number.
#include "formats.h"
#include "lanes.h"
#include "rounding.h"

namespace {

// The low `bits` of a value, extended to 64.
u64 extended(u64 value, int bits, bool is_signed) {
  return is_signed ? u64(i64(value << (64 - bits)) >> (64 - bits)) : value << (64 - bits) >> (64 - bits);
}

Step between_integers(const Instruction& in, const Type& to, const Type& from) {
  bool from_signed = from.is_signed(), to_signed = to.is_signed();
  return lanewise<u64, u64>(in, [=, from_bits = from.bits, to_bits = to.bits](u64 x) {
    return extended(extended(x, from_bits, from_signed), to_bits, to_signed);
  });
}

template <class Narrow, int BITS>
Step pair_from_floats(Instruction& in) {
  return lanewise<u32, float, float>(in, [relu = in.take("relu")](float high, float low) {
    auto narrow = [=](float x) { return Narrow::narrow(relu && x < 0 ? 0 : x); };
    return narrow(high) << BITS | narrow(low);
  });
}

template <class From, int FROM_BITS, class To, int TO_BITS>
Step pair_from_pair(const Instruction& in) {
  return lanewise<u32, u32>(in, [](u32 x) {
    constexpr u32 ONES = (1 << FROM_BITS) - 1;
    return To::narrow(From::widen(x >> FROM_BITS & ONES)) << TO_BITS | To::narrow(From::widen(x & ONES));
  });
}

template <class Narrow>
Step toward_zero(const Instruction& in) {
  return lanewise<u32, float>(in, [](float x) {
    u32 nearest = Narrow::narrow(x);
    return nearest - (std::fabs(Narrow::widen(nearest)) > std::fabs(x));
  });
}

// The frequent conversions, and those of pairs. `types` is the result's and then the source's.
Step direct(Instruction& in, const std::string& types) {
  auto is = [&](const char* wanted, std::vector<std::string> modifiers = {}) {
    if (types != wanted) return false;
    for (auto& each : modifiers)
      if (!in.has(each)) return false;
    for (auto& each : modifiers) in.take(each);
    return true;
  };
  if (is("f32 f16")) return lanewise<float, u32>(in, [](u32 x) { return Half::widen(x); });
  if (is("f32 bf16")) return lanewise<float, u32>(in, [](u32 x) { return Brain::widen(x); });
  if (is("f32 s32", {"rn"})) return lanewise<float, i32>(in, [](i32 x) { return x; });
  if (is("f32 s16", {"rn"})) return lanewise<float, i16>(in, [](i16 x) { return x; });
  if (is("f32 u16", {"rn"})) return lanewise<float, u16>(in, [](u16 x) { return x; });
  if (is("tf32 f32", {"rna"})) return lanewise<u32, u32>(in, [](u32 x) { return (x + 0x1000) & ~0x1fffu; });
  if (is("f16 f32", {"rn"})) return lanewise<u32, float>(in, [](float x) { return Half::narrow(x); });
  if (is("bf16 f32", {"rn"})) return lanewise<u32, float>(in, [](float x) { return Brain::narrow(x); });
  if (is("f16 f32", {"rz"})) return toward_zero<Half>(in);
  if (is("bf16 f32", {"rz"})) return toward_zero<Brain>(in);
  if (is("f16x2 f32", {"rn"})) return pair_from_floats<Half, 16>(in);
  if (is("bf16x2 f32", {"rn"})) return pair_from_floats<Brain, 16>(in);
  if (is("f16x2 e4m3x2", {"rn"})) return pair_from_pair<E4M3, 8, Half, 16>(in);
  if (is("f16x2 e5m2x2", {"rn"})) return pair_from_pair<E5M2, 8, Half, 16>(in);
  if (is("bf16x2 e4m3x2", {"rn"})) return pair_from_pair<E4M3, 8, Brain, 16>(in);
  if (is("bf16x2 e5m2x2", {"rn"})) return pair_from_pair<E5M2, 8, Brain, 16>(in);
  if (is("e4m3x2 f32", {"rn", "satfinite"})) return pair_from_floats<E4M3, 8>(in);
  if (is("e5m2x2 f32", {"rn", "satfinite"})) return pair_from_floats<E5M2, 8>(in);
  if (is("e4m3x2 f16x2", {"rn", "satfinite"})) return pair_from_pair<Half, 16, E4M3, 8>(in);
  if (is("e5m2x2 f16x2", {"rn", "satfinite"})) return pair_from_pair<Half, 16, E5M2, 8>(in);
  if (is("e4m3x2 bf16x2", {"rn", "satfinite"})) return pair_from_pair<Brain, 16, E4M3, 8>(in);
  if (is("e5m2x2 bf16x2", {"rn", "satfinite"})) return pair_from_pair<Brain, 16, E5M2, 8>(in);
  return {};
}

// A type of one number, which converts to and from any other through a type `Exact` that holds its values.
struct Scalar {
  enum Kind { integer, f16, bf16, f32, f64 } kind;
  int bits;
  bool is_signed, flushes;

  Scalar(const Type& type, bool flushes) : bits(type.bits), is_signed(type.is_signed()), flushes(flushes) {
    static const std::map<std::string, Kind> FLOATS = {
        {"f16", f16}, {"bf16", bf16}, {"f32", f32}, {"f64", f64}};
    if (!type.is_integer() && !FLOATS.contains(type.name)) throw Unsupported(type.name);
    kind = type.is_integer() ? integer : FLOATS.at(type.name);
  }

  template <class Exact>
  Exact value_of(u64 x) const {
    if (kind == f32) return flushes ? flushed(float_of(x)) : float_of(x);
    if (kind == f16) return Half::widen(x);
    if (kind == bf16) return Brain::widen(x);
    if (kind == f64) return std::bit_cast<double>(x);
    return is_signed ? Exact(i64(extended(x, bits, true))) : Exact(extended(x, bits, false));
  }

  // An integer saturates, and takes NaN for zero.
  u64 encoded(auto value) const {
    if (kind == f32) return bits_of(flushes ? flushed(value) : float(value));
    if (kind == f16) return Half::narrow(rounded_to_odd(value));
    if (kind == bf16) return Brain::narrow(rounded_to_odd(value));
    if (kind == f64) return std::bit_cast<u64>(double(value));
    u64 most = ~0ull >> (64 - bits + is_signed);
    i64 least = is_signed ? ~most : 0;
    if (value != value) return 0;
    return value >= most ? most : value <= least ? least : value < 0 ? u64(i64(value)) : u64(value);
  }
};

template <class Exact>
Step through(Instruction& in, const Type& to_type, const Type& from_type) {
  bool flushes = in.take("ftz"), saturates = in.take("sat") && !to_type.is_integer();
  Scalar from(from_type, flushes), to(to_type, flushes);
  auto to_whole = in.take_any({"rni", "rzi", "rmi", "rpi"});
  char direction = to_whole.empty() ? 0 : to_whole[1];
  int mode = take_rounding(in);
  if (mode != FE_TONEAREST && (to.kind == Scalar::f16 || to.kind == Scalar::bf16)) return {};
  Step step = lanewise<u64, u64>(in, [=](u64 x) {
    Exact value = from.value_of<Exact>(x);
    if (direction == 'n') value = std::rint(value);
    if (direction == 'z') value = std::trunc(value);
    if (direction == 'm') value = std::floor(value);
    if (direction == 'p') value = std::ceil(value);
    if (saturates) value = value > 0 ? std::min<Exact>(value, 1) : 0;
    return to.encoded(value);
  });
  return rounding(mode, step);
}

}  // namespace

Step decode_convert(Instruction& in) {
  if (in.name != "cvt") return {};
  Type to = in.take_type(), from = in.take_type();
  if (to.is_integer() && from.is_integer() && in.modifiers.empty()) return between_integers(in, to, from);
  if (Step step = direct(in, to.name + " " + from.name)) return step;
  bool outgrows_double = from.is_integer() && from.bits == 64;
  return outgrows_double ? through<long double>(in, to, from) : through<double>(in, to, from);
}
