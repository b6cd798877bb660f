// Barriers, mbarriers, fences, the dependent launch, and the instructions that end a launch.
#include "lanes.h"

void Block::open_barriers() {
  int live = std::count_if(warps.begin(), warps.end(), [](Warp& warp) { return warp.state != Warp::exited; });
  for (auto& [id, barrier] : barriers) {
    if (!barrier.arrived || barrier.arrived < (barrier.expected ? barrier.expected : live)) continue;
    for (int index : barrier.waiting) {
      warps[index].state = Warp::ready;
      if (races) races->clocks[index].join(barrier.clock);
    }
    barrier.waiting.clear(), barrier.arrived = 0, barrier.clock = {};
  }
}

Mbarrier& Block::mbarrier_at(u32 address) {
  auto found = mbarriers.find(address);
  if (found == mbarriers.end()) throw Fault("an mbarrier is used that is not initialised");
  return found->second;
}

void Block::advance(Mbarrier& barrier) {
  if (barrier.pending < 0) throw Fault("an mbarrier has more arrivals than it expects");
  if (barrier.pending || barrier.bytes) return;
  barrier.phase++, barrier.pending = barrier.expected, barrier.completed = barrier.arriving;
  for (auto& warp : warps)
    if (warp.state == Warp::polling) warp.state = Warp::ready;
}

namespace {

Step block_barrier(Instruction& in) {
  in.collective = true;
  in.take("cta"), in.take("aligned");
  if (in.take("warp")) return in.take("sync"), [](Warp&, Mask) {};
  bool waits = in.take_any({"sync", "arrive"}) == "sync";
  return [waits, operands = in.operands](Warp& warp, Mask lanes) {
    int lane = __builtin_ctz(lanes);
    Block& block = *warp.block;
    Barrier& barrier = block.barriers[warp[operands[0].regs[0]][lane]];
    barrier.expected = operands.size() > 1 ? warp[operands[1].regs[0]][lane] / LANES : 0;
    barrier.arrived++;
    if (block.races) block.races->release(warp.index, barrier.clock);
    if (waits) barrier.waiting.push_back(warp.index), warp.state = Warp::at_barrier;
    block.open_barriers();
  };
}

// To the race detector, setting up an mbarrier is a write of its bytes, and using it is a read.
template <class F>
Step on_mbarrier(const Operand& operand, bool writes, F act) {
  return [=, base = operand.regs.at(0), offset = operand.value](Warp& warp, Mask lanes) {
    Races* races = warp.begin_access(THREADS, writes, Proxy::generic);
    u32 last = 0;
    each_lane(lanes, [&](int lane) {
      u32 address = warp[base][lane] + offset;
      u8* bytes = warp.block->shared_at(address, 8, 8);
      if (races && address != last) races->touch(bytes, 8);
      act(warp, lane, last = address);
    });
  };
}

Step mbarrier(Instruction& in) {
  in.take_any({"shared", "shared::cta"}), in.take("b64"), in.take_any({"release", "acquire"}), in.take("cta");
  if (in.take("init"))
    return on_mbarrier(in.operands[0], true, [count = in.reg(1)](Warp& warp, int lane, u32 address) {
      Block& block = *warp.block;
      int expected = warp[count][lane];
      block.mbarriers[address] = {expected, expected, block.races ? block.races->new_agent() : 0};
    });
  if (in.take("inval"))
    return on_mbarrier(in.operands[0], true, [](Warp& warp, int, u32 address) {
      if (warp.block->mbarrier_at(address).bytes)
        warp.block->report("an mbarrier is invalidated under a copy", warp.line);
      warp.block->mbarriers.erase(address);
    });
  if (in.take("arrive")) {
    bool expects = in.take("expect_tx"), has_number = in.operands.size() > 2;
    return on_mbarrier(in.operands[1], false,
                       [=, number = in.reg(has_number ? 2 : 0)](Warp& warp, int lane, u32 address) {
                         Mbarrier& barrier = warp.block->mbarrier_at(address);
                         barrier.bytes += expects ? warp[number][lane] : 0;
                         barrier.pending -= has_number && !expects ? warp[number][lane] : 1;
                         if (warp.block->races) warp.block->races->release(warp.index, barrier.arriving);
                         warp.block->advance(barrier);
                       });
  }
  if (in.take_any({"try_wait", "test_wait"}) == "" || !in.take("parity")) return {};
  return on_mbarrier(in.operands[1], false,
                     [done = in.reg(0), parity = in.reg(2)](Warp& warp, int lane, u32 address) {
                       Mbarrier& barrier = warp.block->mbarrier_at(address);
                       warp[done][lane] = (barrier.phase ^ warp[parity][lane]) & 1;
                       if (!warp[done][lane])
                         warp.state = Warp::polling;
                       else if (Races* races = warp.block->races.get()) {
                         races->clocks[warp.index].join(barrier.completed);
                         races->clocks[warp.index].seen[barrier.agent] = barrier.phase;
                       }
                     });
}

void fence_proxies(Warp& warp, Mask) {
  if (!warp.block->races) return;
  Clock& clock = warp.block->races->clocks[warp.index];
  clock.fenced = clock.seen;
  clock.seen[warp.agent(THREADS)]++;
}

// A call of the driver's __assertfail. The operands are the local addresses of its arguments.
Step failed_assertion(const Instruction& in) {
  return [message = in.reg(0), file = in.reg(1), line = in.reg(2)](Warp& warp, Mask lanes) {
    int lane = __builtin_ctz(lanes);
    auto argument = [&](Reg address, u32 bytes) {
      u64 value = 0;
      std::memcpy(&value, warp.local_at(lane, warp.value(address, lane), bytes), bytes);
      return value;
    };
    auto text = [&](Reg address) {
      std::string letters;
      for (u64 at = argument(address, 8); char letter = *warp.block->global_at(at, 1, 1, false); at++)
        letters += letter == '\n' ? ' ' : letter;
      return letters;
    };
    throw Fault("device-side assert triggered: " + text(file) + ":" + std::to_string(argument(line, 4)) +
                ": Assertion `" + text(message) + "` failed");
  };
}

}  // namespace

Step decode_sync(Instruction& in) {
  auto nothing = [](Warp&, Mask) {};
  if (in.name == "bar" || in.name == "barrier") return block_barrier(in);
  if (in.name == "mbarrier") return mbarrier(in);
  if (in.name == "fence" && in.take("proxy") && in.take("async")) {
    in.take_any({"shared::cta", "shared::cluster", "global"});
    return fence_proxies;
  }
  if (in.name == "griddepcontrol" && in.take("launch_dependents"))
    return [](Warp& warp, Mask) {
      if (!warp.has_waited_for_grid) warp.block->report("signals before it waits", warp.line);
    };
  if (in.name == "griddepcontrol" && in.take("wait"))
    return [](Warp& warp, Mask) { warp.has_waited_for_grid = true; };
  // No other fence has anything to order while blocks run one by one.
  if (in.name == "fence" || in.name == "membar" || in.name == "setmaxnreg" || in.name == "nanosleep") {
    in.modifiers.clear();
    return nothing;
  }
  if (in.name == "__assertfail") return failed_assertion(in);
  if (in.name == "trap") return [](Warp&, Mask) { throw Fault("trap"); };
  return {};
}
