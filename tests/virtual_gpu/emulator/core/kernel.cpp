// Read a kernel as assemble.py writes it, and decode each of its instructions.
#include <cstdlib>

#include "machine.h"

namespace {

// Words between spaces. A list is its length, and then its items.
struct Words {
  const char* next;

  std::string word() {
    const char* start = next + std::strspn(next, " ");
    next = start + std::strcspn(start, " ");
    return {start, next};
  }
  u64 number() { return std::strtoull(word().c_str(), nullptr, 10); }
};

// An instruction that no decoder knows in full is an error only if it runs.
void decode(Instruction& in) {
  if (in.name == "bra" || in.name == "exit") {
    in.flow = in.name == "bra" ? Flow::branch : Flow::exit;
    return;
  }
  std::string reason = "instruction";
  for (auto decoder :
       {decode_sync, decode_tma, decode_memory, decode_atomic, decode_mma, decode_tensor_memory,
        decode_exchange, decode_convert, decode_bits, decode_integer, decode_floating}) {
    Instruction attempt = in;
    try {
      attempt.step = decoder(attempt);
    } catch (const std::exception& error) {
      reason = error.what();
    }
    if (!attempt.step) continue;
    if (attempt.modifiers.empty()) {
      in = std::move(attempt);
      return;
    }
    reason = "modifier " + attempt.modifiers[0];
  }
  in.is_unsupported = true;
  in.step = [reason](Warp&, Mask) { throw Unsupported(reason); };
}

Instruction read_instruction(Words& words) {
  Instruction in;
  in.line = words.number();
  in.guard = words.number();
  in.negated = words.number();
  in.name = words.word();
  in.modifiers.resize(words.number());
  for (auto& modifier : in.modifiers) modifier = words.word();
  in.operands.resize(words.number());
  for (Operand& operand : in.operands) {
    operand.value = words.number();
    operand.regs.resize(words.number());
    for (Reg& reg : operand.regs) reg = {u32(words.number()), words.number() != 0};
  }
  return in;
}

}  // namespace

Kernel::Kernel(const char* assembled) {
  Words words{assembled};
  slots = words.number();
  local_bytes = words.number();
  parameters.resize(words.number());
  for (Parameter& parameter : parameters) parameter = {u32(words.number()), u32(words.number())};
  numbers.resize(words.number());
  for (Number& number : numbers) number = {u32(words.number()), words.number()};
  code.resize(words.number());
  for (Instruction& in : code) {
    in = read_instruction(words);
    has_atomics |= in.name == "atom";
    decode(in);
  }
}
