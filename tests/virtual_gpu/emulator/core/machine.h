// The state of a launch, of one of its blocks and of that block's warps.
#pragma once
#include <cstring>
#include <deque>
#include <map>
#include <tuple>

#include "races.h"

constexpr u32 SHARED_BASE = 1024;  // The driver reserves what lies below.
constexpr u8 POISON = 0xFF;        // A NaN in every floating-point type.

// A decoded kernel. Its launches share it, and none changes it.
struct Kernel {
  struct Parameter {
    u32 offset, size;
  };
  struct Number {
    u32 slot;
    u64 value;
  };
  explicit Kernel(const char* assembled);

  u32 slots, local_bytes;
  std::vector<Parameter> parameters;
  std::vector<Number> numbers;
  std::vector<Instruction> code;
  bool has_atomics = false;
};

// Global memory that a launch may touch.
struct Range {
  u64 begin, end, writable;
};

// A linear congruential generator, so that a seed means the same order with every C++ library.
struct Random {
  u64 state;
  u64 below(u64 limit) {
    state = state * 6364136223846793005 + 1442695040888963407;
    return (state >> 32) % limit;
  }
};

struct Launch {
  const Kernel& kernel;
  u32 grid[3], threads, shared_bytes;
  bool dependent;
  Random random;
  std::vector<Range> ranges;
  u64 parameters = 0;                                         // Their generic address.
  std::map<std::tuple<std::string, int, int>, u64> findings;  // How often each kind occurred at two lines.
  u64 executed = 0;
  int failed_line = 0;
};

// Asynchronous work in groups, which a wait retires oldest first.
struct Groups {
  u32 committed = 0, retired = 0;
  u32 open() const { return committed + 1; }
  void retire_all_but(u32 pending) { retired = std::max(retired, committed - std::min(committed, pending)); }
};

struct Copy {
  u32 group, count;
  u8 *to, bytes[16];
};

struct Deferred {
  u32 group;
  std::function<void()> finish;
};

struct Path {
  int pc;
  Mask lanes;
};

// A register that a wgmma of some group uses.
struct Loan {
  u32 group = 0;
  bool is_accumulator = false;
};

struct Barrier {
  std::vector<int> waiting;
  int arrived = 0, expected = 0;  // Warps. If none is expected, all live ones are.
  Clock clock;
};

struct Mbarrier {
  int expected, pending, agent;
  i64 bytes = 0;
  u32 phase = 0;
  Clock arriving, completed;
};

struct Block;

struct Warp {
  enum State { ready, at_barrier, polling, exited };
  Block* block;
  u32* registers;
  int index, line = 0;
  State state = ready;
  Mask live = ~0u;
  Path path{0, ~0u};
  std::vector<Path> other_paths;
  Mask carries = 0;  // Each lane's carry flag, of add.cc and its kin.
  bool has_waited_for_grid = false;
  Groups groups[AGENTS_OF_A_WARP];
  std::deque<Copy> copies;
  std::deque<Deferred> bulk_stores;
  std::vector<Loan> loans;
  std::vector<u8> local;

  u32* operator[](Reg reg) const { return registers + reg.slot * LANES; }
  u64 value(Reg reg, int lane) const {
    return (*this)[reg][lane] | (reg.wide ? u64((*this)[reg][LANES + lane]) << 32 : 0);
  }
  void set(Reg reg, int lane, u64 value) {
    (*this)[reg][lane] = value;
    if (reg.wide) (*this)[reg][LANES + lane] = value >> 32;
  }
  u8* local_at(int lane, u32 address, u32 count) {
    u64 frame = local.size() / LANES;
    if (u64(address) + count > frame) throw Fault("local memory out of bounds");
    return &local[lane * frame + address];
  }
  int agent(Agent which) const { return index * AGENTS_OF_A_WARP + which; }
  // The race detector, ready for this instruction's touches. Null if the block is not checked.
  Races* begin_access(Agent by, bool writes, Proxy proxy = Proxy::generic);
  void wait(Agent queue, u32 pending);
};

struct Block {
  Launch& launch;
  u8* shared;
  std::unique_ptr<Races> races;
  std::vector<Warp> warps;
  std::map<u32, Barrier> barriers;
  std::map<u32, Mbarrier> mbarriers;
  std::deque<std::function<void()>> in_flight;  // It lands only when no warp can go on without it.
  std::vector<u32> tensor_memory;
  u32 tensor_columns = 0;
  const Range* last_range = nullptr;

  void report(const std::string& kind, int line, int other_line = 0) {
    launch.findings[{kind, line, other_line}]++;
  }

  u8* shared_at(u32 address, u32 count, u32 alignment) {
    if (address < SHARED_BASE || u64(address) + count > SHARED_BASE + launch.shared_bytes)
      throw Fault("shared memory out of bounds, at offset " + std::to_string(i64(address) - SHARED_BASE));
    if (address & (alignment - 1)) throw Fault("misaligned shared address");
    return shared + address;
  }

  u8* global_at(u64 address, u64 count, u32 alignment, bool writes) {
    auto holds = [&](const Range& r) {
      return address >= r.begin && address < r.end && count <= r.end - address && (r.writable || !writes);
    };
    if (address & (alignment - 1)) throw Fault("misaligned global address");
    if (last_range && holds(*last_range)) return (u8*)address;
    for (auto& range : launch.ranges)
      if (holds(range)) return last_range = &range, (u8*)address;
    throw Fault(writes ? "global store outside every output" : "global load out of bounds");
  }

  bool is_written(const u8* bytes) const {
    for (auto& range : launch.ranges)
      if (range.writable && u64(bytes) >= range.begin && u64(bytes) < range.end) return true;
    return false;
  }

  Mbarrier& mbarrier_at(u32 address);
  void advance(Mbarrier&);
  void open_barriers();
};

void run_grid(Launch&, const u8* arguments, u64 checked_blocks);
void run_block(Block&);

inline Races* Warp::begin_access(Agent by, bool writes, Proxy proxy) {
  Races* races = block->races.get();
  if (races) {
    u32 time = by == THREADS ? races->clocks[index].seen[agent(by)] : groups[by].open();
    races->begin(index, {agent(by), time, writes, proxy, line});
  }
  return races;
}

inline void Warp::wait(Agent queue, u32 pending) {
  groups[queue].retire_all_but(pending);
  if (block->races) block->races->clocks[index].seen[agent(queue)] = groups[queue].retired;
}

inline void require_grid_wait(Warp& warp, const char* what = "global access or exit") {
  if (warp.block->launch.dependent && !warp.has_waited_for_grid)
    warp.block->report(std::string(what) + " before griddepcontrol.wait", warp.line);
}

inline void require_all(Mask lanes) {
  if (lanes != ~0u) throw Fault("only some lanes run an aligned instruction");
}

template <class F>
void each_lane(Mask lanes, F visit) {
  for (; lanes; lanes &= lanes - 1) visit(__builtin_ctz(lanes));
}

// Where a swizzle of `span` bytes puts an address. A span of 16 is no swizzle.
inline u32 swizzled(u32 address, u32 span) { return address ^ (((address >> 7) & (span / 16 - 1)) << 4); }
