// Run one block. A warp is picked at random and runs until it has to wait.
#include "machine.h"

namespace {

constexpr u64 MOST_STEPS_WITHOUT_A_WAIT = 1ull << 31;

// Go on with the earliest path. One that has come to a collective instruction waits there for the others.
void choose_path(Warp& warp, const std::vector<Instruction>& code) {
  auto& paths = warp.other_paths;
  auto same = std::find_if(paths.begin(), paths.end(), [&](Path path) { return path.pc == warp.path.pc; });
  if (same != paths.end())
    same->lanes |= warp.path.lanes;
  else if (warp.path.lanes)
    paths.push_back(warp.path);
  Path* best = nullptr;
  for (Path& path : paths)
    if ((path.lanes == warp.live || !code[path.pc].collective) && (!best || path.pc < best->pc)) best = &path;
  if (!best) throw Fault("the lanes of a warp wait at different instructions");
  warp.path = *best, *best = paths.back(), paths.pop_back();
}

// The assembler coalesces a move of an accumulator, so the move only passes the loan on.
void check_loans(Warp& warp, const Instruction& in) {
  if (in.name == "wgmma" || in.operands.empty()) return;
  auto lent = [&](Reg reg) { return warp.loans[reg.slot].group > warp.groups[PRODUCTS].retired; };
  bool is_move = in.name == "mov" && in.operands[0].regs.size() == 1 && in.operands[1].regs.size() == 1;
  for (size_t i = 0; i < in.operands.size(); i++)
    for (Reg reg : in.operands[i].regs) {
      if (!lent(reg)) continue;
      if (!warp.loans[reg.slot].is_accumulator && i == 0)
        warp.block->report("a running wgmma's A is overwritten", in.line);
      if (warp.loans[reg.slot].is_accumulator && !is_move)
        warp.block->report("a running wgmma's accumulator is used", in.line);
    }
  if (is_move)
    warp.loans[in.reg(0).slot] =
        warp.loans[in.reg(1).slot].is_accumulator ? warp.loans[in.reg(1).slot] : Loan{};
}

void leave(Warp& warp) {
  require_grid_wait(warp);
  if (!warp.bulk_stores.empty()) warp.block->report("exit while a bulk store reads shared memory", warp.line);
  for (auto& store : warp.bulk_stores) store.finish();
  warp.state = Warp::exited;
  warp.block->open_barriers();
}

void run_warp(Warp& warp) {
  Launch& launch = warp.block->launch;
  u64 steps = 0;
  for (; warp.state == Warp::ready; steps++) {
    if (steps == MOST_STEPS_WITHOUT_A_WAIT) throw Fault("a loop does not end");
    if (!warp.other_paths.empty()) choose_path(warp, launch.kernel.code);
    const Instruction& in = launch.kernel.code[warp.path.pc++];
    warp.line = in.line;
    Mask lanes = warp.path.lanes;
    if (in.guard >= 0) {
      Mask holds = 0;
      const u32* guard = warp[{u32(in.guard), false}];
      for (u32 lane = 0; lane < LANES; lane++) holds |= (guard[lane] & 1) << lane;
      if (!(lanes &= in.negated ? ~holds : holds)) continue;
    }
    if (in.flow == Flow::next) {
      if (!warp.loans.empty()) check_loans(warp, in);
      in.step(warp, lanes);
    } else if (in.flow == Flow::branch) {
      if (lanes != warp.path.lanes) {
        Path behind{warp.path.pc, warp.path.lanes & ~lanes};
        auto same = std::find_if(warp.other_paths.begin(), warp.other_paths.end(),
                                 [&](Path path) { return path.pc == behind.pc; });
        if (same == warp.other_paths.end())
          warp.other_paths.push_back(behind);
        else
          same->lanes |= behind.lanes;
      }
      warp.path = {int(in.operands[0].value), lanes};
    } else {
      warp.path.lanes &= ~lanes;
      if (!(warp.live &= ~lanes)) leave(warp);
    }
  }
  launch.executed += steps;
}

}  // namespace

void run_block(Block& block) {
  std::vector<Warp*> ready;
  while (true) {
    ready.clear();
    for (auto& warp : block.warps)
      if (warp.state == Warp::ready) ready.push_back(&warp);
    auto stuck = std::find_if(block.warps.begin(), block.warps.end(),
                              [](Warp& warp) { return warp.state != Warp::exited; });
    if (stuck == block.warps.end()) break;
    Warp& warp = ready.empty() ? *stuck : *ready[block.launch.random.below(ready.size())];
    try {
      if (!ready.empty())
        run_warp(warp);
      else if (block.in_flight.empty())
        throw Fault("deadlock");
      else
        block.in_flight.front()(), block.in_flight.pop_front();
    } catch (...) {
      block.launch.failed_line = warp.line;
      throw;
    }
  }
  if (!block.in_flight.empty()) block.report("exit while asynchronous work is in flight", 0);
}
