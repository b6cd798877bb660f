// One PTX instruction, and the means to decode it.
#pragma once
#include <algorithm>
#include <cstdint>
#include <functional>
#include <initializer_list>
#include <stdexcept>
#include <string>
#include <vector>

using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;
using i8 = int8_t;
using i16 = int16_t;
using i32 = int32_t;
using i64 = int64_t;
using Mask = u32;
constexpr int LANES = 32;

// What would end the launch on a GPU.
struct Fault : std::runtime_error {
  using runtime_error::runtime_error;
};
// What this emulator does not model.
struct Unsupported : std::runtime_error {
  using runtime_error::runtime_error;
};

// A slot holds 32 bits for each lane. A wide register takes two: its low halves, then its high ones.
struct Reg {
  u32 slot;
  bool wide;
};

// A register, a vector or an address. `value` is an immediate's, an address's offset, or a label's position.
struct Operand {
  std::vector<Reg> regs;
  i64 value;
};

struct Type {
  std::string name;
  int bits;
  bool is_signed() const { return name[0] == 's'; }
  bool is_integer() const { return name == "pred" || (name.find_first_of("sub") == 0 && name[1] != 'f'); }
};

struct Warp;
using Step = std::function<void(Warp&, Mask)>;
enum class Flow { next, branch, exit };

struct Instruction {
  Step step;
  Flow flow = Flow::next;
  int guard;  // A slot, or -1.
  bool negated;
  bool collective = false;  // Every live lane has to arrive before it runs.
  bool is_unsupported = false;
  int line;
  std::string name;
  std::vector<std::string> modifiers;  // A decoder takes those it knows. Any that is left is unsupported.
  std::vector<Operand> operands;

  Reg reg(size_t operand, size_t element = 0) const { return operands.at(operand).regs.at(element); }

  bool has(const std::string& modifier) const {
    return std::count(modifiers.begin(), modifiers.end(), modifier);
  }

  bool take(const std::string& modifier) {
    auto found = std::find(modifiers.begin(), modifiers.end(), modifier);
    return found != modifiers.end() && (modifiers.erase(found), true);
  }

  std::string take_any(std::initializer_list<const char*> choices) {
    for (auto choice : choices)
      if (take(choice)) return choice;
    return "";
  }

  std::string take_prefixed(const std::string& prefix) {
    for (std::string each : modifiers)
      if (each.rfind(prefix, 0) == 0) return take(each), each;
    return "";
  }

  // The first type that is left.
  Type take_type() {
    static const Type types[] = {{"pred", 32},   {"b8", 8},      {"u8", 8},     {"s8", 8},     {"b16", 16},
                                 {"u16", 16},    {"s16", 16},    {"b32", 32},   {"u32", 32},   {"s32", 32},
                                 {"b64", 64},    {"u64", 64},    {"s64", 64},   {"f16", 16},   {"bf16", 16},
                                 {"f16x2", 32},  {"bf16x2", 32}, {"f32", 32},   {"tf32", 32},  {"f64", 64},
                                 {"e4m3", 8},    {"e5m2", 8},    {"s16x2", 32}, {"u16x2", 32}, {"f32x2", 64},
                                 {"e4m3x2", 16}, {"e5m2x2", 16}};
    for (auto& modifier : modifiers)
      for (auto& type : types)
        if (type.name == modifier) return take(type.name), type;
    return {"none", 0};
  }
};

// Each returns an empty step for an instruction that is not its own.
Step decode_sync(Instruction&);
Step decode_tma(Instruction&);
Step decode_memory(Instruction&);
Step decode_atomic(Instruction&);
Step decode_mma(Instruction&);
Step decode_tensor_memory(Instruction&);
Step decode_exchange(Instruction&);
Step decode_convert(Instruction&);
Step decode_bits(Instruction&);
Step decode_integer(Instruction&);
Step decode_floating(Instruction&);
