// Finds accesses to one byte that nothing in a block orders, with vector clocks.
//
// Each warp is an agent, and so is each of its queues of asynchronous work, whose time is the number of a
// group. An mbarrier is an agent whose time is its phase. A wait teaches a warp how far such an agent has
// got.
#pragma once
#include <array>
#include <memory>
#include <unordered_map>

#include "instruction.h"

enum Agent { THREADS, COPIES, PRODUCTS, BULK_STORES, AGENTS_OF_A_WARP };
// The way to memory. Atomics count as one of their own, since they do not race with each other.
enum class Proxy { generic, async, atomic };

struct Clock {
  std::vector<u32> seen, fenced;  // `fenced` is what was seen before a fence.proxy.async.
  void join(const Clock& other);
};

struct Access {
  int agent;
  u32 time;
  bool writes;
  Proxy proxy;
  int line;
};

class Races {
 public:
  using Report = std::function<void(const std::string& kind, int line, int other_line)>;
  Races(int warps, Report report);

  std::vector<Clock> clocks;
  int new_agent();
  void release(int warp, Clock& into);

  // The touches that follow belong to this access.
  void begin(int warp, Access access);
  // Two warps may store the same `incoming` bytes to one place.
  void touch(const u8* bytes, size_t count, const u8* incoming = nullptr);

 private:
  static constexpr int PAGE = 4096, MOST_MBARRIERS = 96;
  struct History {
    u32 write = 0, reads = 0;  // Positions in `accesses_` and `sets_`.
  };
  History after(History before, bool same_value);
  void require_order(const Access& earlier, bool same_value);

  Report report_;
  int agents_, warp_ = 0, warps_;
  std::vector<Access> accesses_{1};
  std::vector<std::vector<u32>> sets_{1};
  std::unordered_map<u32, u32> grown_;
  std::unordered_map<u64, std::unique_ptr<std::array<History, PAGE>>> pages_;
};
