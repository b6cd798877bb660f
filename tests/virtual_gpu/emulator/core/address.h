// The address operand of a memory instruction, in each state space.
#pragma once
#include "machine.h"

// `generic` also stands for constants, whose addresses are the host's, as global ones are.
enum class Space { global, shared, local, parameter, generic };

// Generic addresses of shared and local memory start here, where the host has none.
constexpr u64 SHARED_WINDOW = 0xff01ull << 48, LOCAL_WINDOW = 0xff02ull << 48;

inline Space take_space(Instruction& in) {
  auto name = in.take_any({"global", "shared", "shared::cta", "local", "param", "param::entry", "const"});
  if (name.starts_with("shared")) return Space::shared;
  if (name.starts_with("param")) return Space::parameter;
  if (name == "local") return Space::local;
  return name == "global" ? Space::global : Space::generic;
}

// What turns an address of a space into a generic one.
inline u64 window_of(Space space, const Launch& launch) {
  if (space == Space::shared) return SHARED_WINDOW;
  if (space == Space::local) return LOCAL_WINDOW;
  return space == Space::parameter ? launch.parameters : 0;
}

struct Address {
  Space space;
  Reg base;
  i64 offset;

  Address(Space space, const Operand& operand)
      : space(space), base(operand.regs.at(0)), offset(operand.value) {}

  // Where the host keeps one lane's `count` bytes, which have to be aligned to their size.
  u8* at(Warp& warp, int lane, u32 count, bool writes) const {
    Block& block = *warp.block;
    u64 address = warp.value(base, lane) + offset;
    if (space == Space::global) return block.global_at(address, count, count, writes);
    if (space == Space::shared) return block.shared_at(address, count, count);
    if (space == Space::local) return warp.local_at(lane, address, count);
    address += window_of(space, block.launch);
    if (address >> 48 == SHARED_WINDOW >> 48) return block.shared_at(address, count, count);
    if (address >> 48 == LOCAL_WINDOW >> 48) return warp.local_at(lane, address, count);
    return block.global_at(address, count, count, writes);
  }

  bool may_race(const Block& block, const u8* bytes) const {
    return space == Space::shared || (space == Space::global && block.is_written(bytes));
  }
};

// Cache hints, and the order and scope of an access, change nothing while blocks run one by one.
inline void drop_hints(Instruction& in) {
  in.take_any({"nc", "ca", "cg", "cs", "cv", "wb", "wt"});
  in.take_any({"weak", "volatile", "relaxed", "acquire", "release", "acq_rel"});
  in.take_any({"cta", "gpu", "sys"});
  in.take_prefixed("L1::");
  if (in.take("L2::cache_hint")) in.operands.pop_back();
  in.take_prefixed("L2::");
}
