// Loads, stores, cp.async, ldmatrix, stmatrix and cvta.
#include "address.h"

namespace {

// Of the lanes that store to one address the last wins here. On a GPU it is not defined which does.
template <class T>
void touch(Warp& warp, Mask lanes, Address address, const std::vector<Reg>& regs, bool writes) {
  std::map<u8*, std::array<T, 8>> places;
  u32 count = regs.size() * sizeof(T);
  each_lane(lanes, [&](int lane) {
    u8* bytes = address.at(warp, lane, count, writes);
    if (!address.may_race(*warp.block, bytes)) return;
    std::array<T, 8> values{};
    for (size_t i = 0; writes && i < regs.size(); i++) values[i] = warp.value(regs[i], lane);
    auto [place, is_new] = places.try_emplace(bytes, values);
    if (place->second != values) warp.block->report("lanes store different values to one address", warp.line);
    place->second = values;
  });
  Races* races = warp.begin_access(THREADS, writes);
  for (auto& [bytes, values] : places) races->touch(bytes, count, writes ? (u8*)values.data() : nullptr);
}

template <class T>
Step transfer(Address address, std::vector<Reg> regs, bool writes) {
  return [=, count = u32(regs.size() * sizeof(T))](Warp& warp, Mask lanes) {
    if (address.space == Space::global) require_grid_wait(warp);
    if (warp.block->races) touch<T>(warp, lanes, address, regs, writes);
    each_lane(lanes, [&](int lane) {
      T* memory = (T*)address.at(warp, lane, count, writes);
      if (writes)
        for (Reg reg : regs) *memory++ = warp.value(reg, lane);
      else
        for (Reg reg : regs) warp.set(reg, lane, *memory++);
    });
  };
}

Step load_or_store(Instruction& in) {
  bool writes = in.name == "st";
  drop_hints(in), in.take_any({"v2", "v4", "v8"});
  Address address = Address(take_space(in), in.operands[!writes]);
  auto regs = in.operands[writes].regs;
  Type type = in.take_type();
  switch (type.is_signed() ? -type.bits : type.bits) {
    case 8:
      return transfer<u8>(address, regs, writes);
    case -8:
      return transfer<i8>(address, regs, writes);
    case 16:
      return transfer<u16>(address, regs, writes);
    case -16:
      return transfer<i16>(address, regs, writes);
    case 32:
      return transfer<u32>(address, regs, writes);
    case -32:
      return transfer<i32>(address, regs, writes);
    case 64:
    case -64:
      return transfer<u64>(address, regs, writes);
  }
  return {};
}

// The destination holds poison from the copy's start until a wait retires it.
Step start_copy(Instruction& in) {
  drop_hints(in), in.take_any({"shared", "shared::cta"}), in.take("global");
  Address to = Address(Space::shared, in.operands[0]), from = Address(Space::global, in.operands[1]);
  return [=, count = u32(in.operands[2].value), present = in.reg(in.operands.size() - 1)](Warp& warp,
                                                                                          Mask lanes) {
    Races* races = warp.begin_access(COPIES, true);
    std::vector<std::pair<u8*, u32>> racing_sources;
    each_lane(lanes, [&](int lane) {
      Copy copy{warp.groups[COPIES].open(), count, to.at(warp, lane, count, true), {}};
      if (u32 wanted = warp[present][lane]) {
        if (wanted > count) throw Fault("cp.async reads more than it writes");
        require_grid_wait(warp);
        u8* source = warp.block->global_at(warp.value(from.base, lane) + from.offset, wanted, count, false);
        std::memcpy(copy.bytes, source, wanted);
        if (races && warp.block->is_written(source)) racing_sources.push_back({source, wanted});
      }
      if (races) races->touch(copy.to, count);
      std::memset(copy.to, POISON, count);
      warp.copies.push_back(copy);
    });
    if (!racing_sources.empty()) warp.begin_access(COPIES, false);
    for (auto [source, bytes] : racing_sources) races->touch(source, bytes);
  };
}

Step copy(Instruction& in) {
  if (in.take("commit_group")) return [](Warp& warp, Mask) { warp.groups[COPIES].committed++; };
  if (!in.take("wait_group")) return start_copy(in);
  return [pending = in.operands[0].value](Warp& warp, Mask) {
    warp.wait(COPIES, pending);
    for (auto& copies = warp.copies; !copies.empty() && copies[0].group <= warp.groups[COPIES].retired;
         copies.pop_front())
      std::memcpy(copies[0].to, copies[0].bytes, copies[0].count);
  };
}

// Lanes 8i to 8i + 7 give the rows of matrix i. A lane holds two neighbours of row lane / 4.
Step matrices(Instruction& in) {
  bool writes = in.name == "stmatrix", transposed = in.take("trans");
  in.collective = true;
  in.take("sync"), in.take("aligned"), in.take("m8n8"), in.take_any({"x1", "x2", "x4"}), in.take("b16");
  return [=, address = Address(take_space(in), in.operands[!writes]), regs = in.operands[writes].regs](
             Warp& warp, Mask lanes) {
    require_all(lanes);
    Races* races = warp.begin_access(THREADS, writes);
    u8* rows[LANES];
    for (size_t lane = 0; lane < 8 * regs.size(); lane++) rows[lane] = address.at(warp, lane, 16, writes);
    for (size_t i = 0; i < regs.size(); i++) {
      u16 tile[8][8];
      auto transpose = [&] {
        for (int row = 0; transposed && row < 8; row++)
          for (int column = 0; column < row; column++) std::swap(tile[row][column], tile[column][row]);
      };
      if (writes) std::memcpy(tile, warp[regs[i]], sizeof tile), transpose();
      for (int row = 0; row < 8; row++) {
        if (races) races->touch(rows[8 * i + row], 16, writes ? (u8*)tile[row] : nullptr);
        writes ? std::memcpy(rows[8 * i + row], tile[row], 16)
               : std::memcpy(tile[row], rows[8 * i + row], 16);
      }
      if (!writes) transpose(), std::memcpy(warp[regs[i]], tile, sizeof tile);
    }
  };
}

// Between an address of one space and a generic one.
Step convert_address(Instruction& in) {
  bool to_space = in.take("to");
  Space space = take_space(in);
  in.take_type();
  return [=, to = in.reg(0), from = in.reg(1)](Warp& warp, Mask lanes) {
    u64 window = window_of(space, warp.block->launch), shift = to_space ? -window : window;
    each_lane(lanes, [&](int lane) { warp.set(to, lane, warp.value(from, lane) + shift); });
  };
}

}  // namespace

Step decode_memory(Instruction& in) {
  if (in.name == "ld" || in.name == "st") return load_or_store(in);
  if (in.name == "cvta") return convert_address(in);
  if (in.name == "ldmatrix" || in.name == "stmatrix") return matrices(in);
  if (in.name == "cp" && in.take("async")) return copy(in);
  if (in.name != "prefetch" && in.name != "createpolicy") return {};
  in.modifiers.clear();
  return [](Warp&, Mask) {};
}
