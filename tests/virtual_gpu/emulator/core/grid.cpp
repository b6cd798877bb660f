// Run the blocks of a launch, one after another.
#include <numeric>

#include "machine.h"

namespace {

// Memory that starts as poison, with the alignment of a tensor map. One thread's launches reuse it.
class Storage {
 public:
  u8* poisoned(size_t bytes) {
    bytes_.assign(bytes + ALIGNMENT, POISON);
    return bytes_.data() + -u64(bytes_.data()) % ALIGNMENT;
  }

 private:
  static constexpr size_t ALIGNMENT = 128;
  std::vector<u8> bytes_;
};

void place_parameters(Launch& launch, const u8* arguments) {
  static thread_local Storage storage;
  auto& parameters = launch.kernel.parameters;
  size_t bytes = parameters.empty() ? 0 : parameters.back().offset + parameters.back().size;
  u8* start = storage.poisoned(bytes);
  for (auto [offset, size] : parameters) {
    std::memcpy(start + offset, arguments, size);
    arguments += size;
  }
  launch.parameters = u64(start);
  launch.ranges.push_back({launch.parameters, launch.parameters + bytes, false});
}

// The register file of each warp, with the kernel's numbers in their slots. All blocks use the same files.
std::vector<u32*> register_files(const Kernel& kernel, u32 warps) {
  static thread_local Storage storage;
  size_t words = (kernel.slots + 1) * LANES;  // cvt reads the slot after a narrow register, and ignores it.
  u32* start = (u32*)storage.poisoned(warps * words * sizeof(u32));
  std::vector<u32*> files;
  for (u32 warp = 0; warp < warps; warp++) {
    files.push_back(start + warp * words);
    for (auto [slot, value] : kernel.numbers) {
      std::fill_n(files.back() + slot * LANES, LANES, value);
      std::fill_n(files.back() + (slot + 1) * LANES, LANES, value >> 32);
    }
  }
  return files;
}

void start_warp(Block& block, u64 block_id, u32* registers) {
  const Launch& launch = block.launch;
  u32 index = block.warps.size();
  Warp& warp = block.warps.emplace_back(Warp{&block, registers, int(index)});
  warp.local.assign(LANES * launch.kernel.local_bytes, POISON);
  if (block.races) warp.loans.resize(launch.kernel.slots);
  // The special registers, in the order of assemble.py's list: %tid.x and %laneid, and then the uniform ones.
  std::iota(registers, registers + LANES, index * LANES);
  std::iota(registers + LANES, registers + 2 * LANES, 0);
  auto [x, y, z] = launch.grid;
  u64 uniform[] = {index, block_id % x, block_id / x % y, block_id / x / y, x, y, z, launch.threads};
  for (size_t i = 0; i < std::size(uniform); i++) std::fill_n(registers + (2 + i) * LANES, LANES, uniform[i]);
}

// Random, unless a block may spin on a flag that an earlier one sets, as in a scan with decoupled look-back.
std::vector<u64> block_order(Launch& launch) {
  std::vector<u64> order(u64(launch.grid[0]) * launch.grid[1] * launch.grid[2]);
  std::iota(order.begin(), order.end(), 0);
  if (!launch.kernel.has_atomics)
    for (size_t left = order.size(); left > 1; left--)
      std::swap(order[left - 1], order[launch.random.below(left)]);
  return order;
}

}  // namespace

void run_grid(Launch& launch, const u8* arguments, u64 checked_blocks) {
  static thread_local Storage shared;
  if (launch.threads % LANES) throw Unsupported("a block that is not whole warps");
  place_parameters(launch, arguments);
  std::vector<u32*> files = register_files(launch.kernel, launch.threads / LANES);
  std::vector<u64> order = block_order(launch);
  for (size_t turn = 0; turn < order.size(); turn++) {
    Block block{launch, shared.poisoned(SHARED_BASE + launch.shared_bytes)};
    // The grid's first and last blocks are checked for races, and so are those that run first.
    bool is_at_an_end = order[turn] == 0 || order[turn] == order.size() - 1;
    if (checked_blocks && (is_at_an_end || turn + 2 < checked_blocks))
      block.races = std::make_unique<Races>(
          files.size(), [&](auto& kind, int line, int other_line) { block.report(kind, line, other_line); });
    block.warps.reserve(files.size());
    for (u32* registers : files) start_warp(block, order[turn], registers);
    run_block(block);
  }
}
