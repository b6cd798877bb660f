#include "races.h"

void Clock::join(const Clock& other) {
  seen.resize(std::max(seen.size(), other.seen.size())), fenced.resize(seen.size());
  for (size_t i = 0; i < other.seen.size(); i++)
    seen[i] = std::max(seen[i], other.seen[i]), fenced[i] = std::max(fenced[i], other.fenced[i]);
}

Races::Races(int warps, Report report) : report_(report), agents_(warps * AGENTS_OF_A_WARP), warps_(warps) {
  std::vector<u32> zeros(agents_ + MOST_MBARRIERS);
  clocks.assign(warps, {zeros, zeros});
  for (int warp = 0; warp < warps; warp++) clocks[warp].seen[warp * AGENTS_OF_A_WARP] = 1;
}

int Races::new_agent() {
  if (agents_ == int(clocks[0].seen.size()))
    for (auto& clock : clocks) clock.seen.push_back(0), clock.fenced.push_back(0);
  return agents_++;
}

void Races::release(int warp, Clock& into) {
  into.join(clocks[warp]);
  clocks[warp].seen[warp * AGENTS_OF_A_WARP]++;
}

void Races::begin(int warp, Access access) {
  warp_ = warp;
  accesses_.push_back(access);
  grown_.clear();
}

void Races::touch(const u8* bytes, size_t count, const u8* incoming) {
  History before{~0u, ~0u}, result;
  History* page = nullptr;
  bool was_same = false;
  for (size_t i = 0; i < count; i++) {
    u64 address = u64(bytes + i);
    if (!page || address % PAGE == 0) {
      auto& found = pages_[address / PAGE];
      if (!found) found = std::make_unique<std::array<History, PAGE>>();
      page = found->data();
    }
    History& history = page[address % PAGE];
    bool same = incoming && incoming[i] == bytes[i];
    if (history.write != before.write || history.reads != before.reads || same != was_same)
      before = history, was_same = same, result = after(before, same);
    history = result;
  }
}

Races::History Races::after(History before, bool same_value) {
  u32 current = accesses_.size() - 1;
  if (before.write && before.write != current) require_order(accesses_[before.write], same_value);
  if (accesses_[current].writes) {
    for (u32 read : sets_[before.reads]) require_order(accesses_[read], false);
    return {current, 0};
  }
  auto [entry, is_new] = grown_.try_emplace(before.reads, sets_.size());
  if (is_new) {
    std::vector<u32> reads{current};
    for (u32 read : sets_[before.reads])
      if (accesses_[read].agent != accesses_[current].agent) reads.push_back(read);
    sets_.push_back(std::move(reads));
  }
  return {before.write, entry->second};
}

void Races::require_order(const Access& earlier, bool same_value) {
  const Access& now = accesses_.back();
  const Clock& clock = clocks[warp_];
  bool is_threads = earlier.agent < warps_ * AGENTS_OF_A_WARP && earlier.agent % AGENTS_OF_A_WARP == THREADS;
  if (earlier.agent == now.agent && now.agent == warp_ * AGENTS_OF_A_WARP + PRODUCTS)
    return;  // They run in order.
  if (earlier.proxy == Proxy::atomic && now.proxy == Proxy::atomic) return;
  auto pair = [&] {
    return std::string(now.writes ? "write" : "read") + (earlier.writes ? " after write" : " after read");
  };
  if (clock.seen[earlier.agent] < earlier.time) {
    if (!(same_value && is_threads)) report_("race: " + pair(), now.line, earlier.line);
  } else if (now.proxy == Proxy::async && earlier.proxy == Proxy::generic &&
             clock.fenced[earlier.agent] < earlier.time) {
    report_("no proxy fence: " + pair() + (is_threads ? "" : " by cp.async"), now.line, earlier.line);
  }
}
