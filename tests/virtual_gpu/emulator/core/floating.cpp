// Floating-point arithmetic. An approximate instruction gets the correctly rounded result.
#include "formats.h"
#include "lanes.h"
#include "rounding.h"

namespace {

// A format says how a function of numbers applies to registers.
struct Single {
  using Stored = float;
  bool flushes;
  float load(float x) const { return flushes ? flushed(x) : x; }
  float apply(auto f, auto... x) const { return load(f(load(x)...)); }
};

struct Double {
  using Stored = double;
  double load(double x) const { return x; }
  double apply(auto f, auto... x) const { return f(x...); }
};

struct TwoSingles {
  using Stored = u64;
  Single one;
  float load(u64) const { throw Unsupported("f32x2"); }
  u64 apply(auto f, auto... x) const {
    return bits_of(one.apply(f, float_of(x)...)) | u64(bits_of(one.apply(f, float_of(x >> 32)...))) << 32;
  }
};

// Both halves of a register are computed. Whatever reads a 16-bit register ignores the upper one.
template <class Narrow>
struct Halves {
  using Stored = u32;
  float load(u32 x) const { return Narrow::widen(x & 0xffff); }
  u32 one(auto f, auto... x) const {
    if constexpr (sizeof...(x) == 3)
      return Narrow::narrow(rounded_to_odd(f(double(load(x))...)));
    else
      return Narrow::narrow(f(load(x)...));
  }
  u32 apply(auto f, auto... x) const { return one(f, x...) | one(f, x >> 16 ...) << 16; }
};

template <class Format>
Step of_format(Instruction& in, Format format) {
  using T = typename Format::Stored;
  auto unary = [&](auto f) { return lanewise<T, T>(in, [=](T a) { return format.apply(f, a); }); };
  auto binary = [&](auto f) {
    return lanewise<T, T, T>(in, [=](T a, T b) { return format.apply(f, a, b); });
  };
  auto& name = in.name;
  // A GPU has one NaN. The host would keep the first operand's bits, and lanes that swap sums would differ.
  if (name == "add") return binary([](auto a, auto b) { return a + b == a + b ? a + b : NAN; });
  if (name == "sub") return binary([](auto a, auto b) { return a - b; });
  if (name == "mul") return binary([](auto a, auto b) { return a * b; });
  if (name == "fma")
    return lanewise<T, T, T, T>(in, [=](T a, T b, T c) {
      return format.apply([](auto x, auto y, auto z) { return std::fma(x, y, z); }, a, b, c);
    });
  if constexpr (!std::is_same_v<Format, TwoSingles>) {
    if (name == "neg") return unary([](auto a) { return -a; });
    if (name == "abs") return unary([](auto a) { return std::fabs(a); });
    if (name == "min" || name == "max") {
      auto choose = [is_min = name == "min", keeps_nan = in.take("NaN")](auto a, auto b) {
        auto chosen = ((a < b) | ((a == b) & std::signbit(a))) == is_min ? a : b;
        return a != a ? (keeps_nan ? a : b) : b != b ? (keeps_nan ? b : a) : chosen;
      };
      if (in.take("xorsign") && in.take("abs"))
        return binary([=](auto a, auto b) {
          auto size = choose(std::fabs(a), std::fabs(b));
          return std::signbit(a) != std::signbit(b) ? -size : size;
        });
      if (in.operands.size() == 3) return binary(choose);
      return lanewise<T, T, T, T>(
          in, [=](T a, T b, T c) { return format.apply(choose, format.apply(choose, a, b), c); });
    }
    if (name == "setp")
      return lanewise<u32, T, T>(in, [=, outcomes = take_comparison(in)](T a, T b) {
        return compare(outcomes, format.load(a), format.load(b));
      });
    bool approximate = in.take("approx");
    if (name == "ex2") return unary([](auto a) { return std::exp2(a); });
    if (name == "tanh") return unary([](auto a) { return std::tanh(a); });
    if constexpr (std::is_floating_point_v<T>) {
      if (name == "testp" && in.take("infinite"))
        return lanewise<u32, T>(in, [](T a) { return std::isinf(a); });
      if (name == "testp" && in.take("finite"))
        return lanewise<u32, T>(in, [](T a) { return std::isfinite(a); });
      if (name == "copysign") return binary([](T a, T b) { return std::copysign(b, a); });
      if (name == "div" && approximate) return binary([](T a, T b) { return a * flushed(1 / b); });
      if (name == "div") return in.take("full"), binary([](T a, T b) { return a / b; });
      if (name == "rcp") return unary([](T a) { return 1 / a; });
      if (name == "sqrt") return unary([](T a) { return std::sqrt(a); });
      if (name == "rsqrt") return unary([](T a) { return T(1 / std::sqrt(double(a))); });
      if (name == "lg2") return unary([](T a) { return std::log2(a); });
      if (name == "sin") return unary([](T a) { return std::sin(a); });
      if (name == "cos") return unary([](T a) { return std::cos(a); });
    }
  }
  return {};
}

template <class Narrow>
Step compare_pairs(Instruction& in) {
  if (in.operands.size() != 3) return {};
  return [outcomes = take_comparison(in), to = in.operands[0].regs, a = in.reg(1), b = in.reg(2)](
             Warp& warp, Mask lanes) {
    each_lane(lanes, [&](int lane) {
      for (int half = 0; half < 2; half++)
        warp[to.at(half)][lane] = compare(outcomes, Narrow::widen(warp[a][lane] >> 16 * half),
                                          Narrow::widen(warp[b][lane] >> 16 * half));
    });
  };
}

// Every operand but the last is narrow.
template <class Narrow>
Step mixed(Instruction& in) {
  if (in.name == "add")
    return lanewise<float, u16, float>(in, [](u16 a, float c) { return Narrow::widen(a) + c; });
  if (in.name == "sub")
    return lanewise<float, u16, float>(in, [](u16 a, float c) { return Narrow::widen(a) - c; });
  if (in.name != "fma") return {};
  return lanewise<float, u16, u16, float>(
      in, [](u16 a, u16 b, float c) { return std::fma(Narrow::widen(a), Narrow::widen(b), c); });
}

}  // namespace

Step decode_floating(Instruction& in) {
  auto type = in.take_type().name;
  int mode = take_rounding(in);
  if (type == "f32" && in.take("f16")) return rounding(mode, mixed<Half>(in));
  if (type == "f32" && in.take("bf16")) return rounding(mode, mixed<Brain>(in));
  if (type == "f32") return rounding(mode, of_format(in, Single{in.take("ftz")}));
  if (type == "f32x2") return rounding(mode, of_format(in, TwoSingles{{in.take("ftz")}}));
  if (type == "f64") return in.take("ftz"), rounding(mode, of_format(in, Double{}));
  if (mode != FE_TONEAREST) return {};
  if (in.name == "setp" && type == "f16x2") return compare_pairs<Half>(in);
  if (in.name == "setp" && type == "bf16x2") return compare_pairs<Brain>(in);
  if (type == "f16" || type == "f16x2") return of_format(in, Halves<Half>{});
  if (type == "bf16" || type == "bf16x2") return of_format(in, Halves<Brain>{});
  return {};
}
