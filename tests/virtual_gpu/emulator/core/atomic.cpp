// atom and red. Lanes take their turns in order.
#include "address.h"
#include "formats.h"

namespace {

// The new bits of an element, from its old ones and the instruction's one or two operands.
using Update = std::function<u64(u64 old, u64 b, u64 c)>;

// For a 16-bit float, or a pair of them. Memory keeps only as many bits as the type has.
template <class Narrow>
Update on_halves(const std::string& op) {
  return [adds = op == "add", is_min = op == "min"](u64 old, u64 b, u64) {
    u64 result = 0;
    for (int shift : {0, 16}) {
      float x = Narrow::widen(old >> shift & 0xffff), y = Narrow::widen(b >> shift & 0xffff);
      result |= Narrow::narrow(adds ? x + y : is_min ? std::fmin(x, y) : std::fmax(x, y)) << shift;
    }
    return result;
  };
}

Update update_of(const std::string& op, const Type& type, Space space) {
  if (type.name.starts_with("f16")) return on_halves<Half>(op);
  if (type.name.starts_with("bf16")) return on_halves<Brain>(op);
  if (op == "add" && type.name == "f32")
    return [flushes = space != Space::shared](u64 old, u64 b, u64) {
      float x = float_of(old), y = float_of(b);
      return bits_of(flushes ? flushed(flushed(x) + flushed(y)) : x + y);
    };
  if (op == "add" && type.name == "f64")
    return [](u64 old, u64 b, u64) {
      return std::bit_cast<u64>(std::bit_cast<double>(old) + std::bit_cast<double>(b));
    };
  if (!type.is_integer()) throw Unsupported("this atomic's type");
  if (op == "add") return [](u64 old, u64 b, u64) { return old + b; };
  if (op == "and") return [](u64 old, u64 b, u64) { return old & b; };
  if (op == "or") return [](u64 old, u64 b, u64) { return old | b; };
  if (op == "xor") return [](u64 old, u64 b, u64) { return old ^ b; };
  if (op == "exch") return [](u64, u64 b, u64) { return b; };
  if (op == "cas") return [](u64 old, u64 b, u64 c) { return old == b ? c : old; };
  if (op.empty()) throw Unsupported("this atomic's operation");
  // With their sign bits flipped, signed numbers compare as unsigned ones.
  return [is_min = op == "min", sign = u64(type.is_signed()) << (type.bits - 1)](u64 old, u64 b, u64) {
    return ((old ^ sign) < (b ^ sign)) == is_min ? old : b;
  };
}

}  // namespace

Step decode_atomic(Instruction& in) {
  if (in.name != "atom" && in.name != "red") return {};
  drop_hints(in);
  in.take("noftz");
  in.take_any({"v2", "v4", "v8"});
  size_t first = in.name == "atom";  // Only atom has a result, which comes before the address.
  Address address(take_space(in), in.operands.at(first));
  Type type = in.take_type();
  auto op = in.take_any({"add", "min", "max", "and", "or", "xor", "exch", "cas"});
  Update update = update_of(op, type, address.space);
  std::vector<Reg> results = first ? in.operands[0].regs : std::vector<Reg>{};
  std::vector<Reg> b = in.operands.at(first + 1).regs, c = in.operands.back().regs;
  return [=, item_bytes = type.bits / 8, ones = ~0ull >> (64 - type.bits)](Warp& warp, Mask lanes) {
    if (address.space == Space::global) require_grid_wait(warp);
    Races* races = warp.begin_access(THREADS, true, Proxy::atomic);
    each_lane(lanes, [&](int lane) {
      u8* bytes = address.at(warp, lane, b.size() * item_bytes, true);
      if (races) races->touch(bytes, b.size() * item_bytes);
      for (size_t i = 0; i < b.size(); i++, bytes += item_bytes) {
        u64 old = 0;
        std::memcpy(&old, bytes, item_bytes);
        u64 updated = update(old, warp.value(b[i], lane) & ones, warp.value(c[i], lane));
        std::memcpy(bytes, &updated, item_bytes);
        if (i < results.size()) warp.set(results[i], lane, old);
      }
    });
  };
}
