// Blackwell's tcgen05, for one block and without scales. A product runs as late as it can.
#include "lanes.h"
#include "operands.h"

namespace {

constexpr u32 ROWS = 128, COLUMNS = 512;

// An address has its row in the upper 16 bits, and its column in the lower.
u32* cells(Block& block, u32 address, u32 count) {
  u32 row = address >> 16, column = address & 0xffff;
  if (row >= ROWS || column + count > block.tensor_columns) throw Fault("tensor memory out of bounds");
  return &block.tensor_memory[row * COLUMNS + column];
}

void allocate(Warp& warp, u32 result, u32 columns) {
  Block& block = *warp.block;
  if (columns < 32 || columns & (columns - 1) || block.tensor_columns + columns > COLUMNS)
    throw Fault("tcgen05.alloc");
  block.tensor_memory.resize(ROWS * COLUMNS, ~0u);
  u8* bytes = block.shared_at(result, 4, 4);
  if (Races* races = warp.begin_access(THREADS, true)) races->touch(bytes, 4);
  std::memcpy(bytes, &block.tensor_columns, 4);
  block.tensor_columns += columns;
}

Step transfer(Instruction& in, bool writes) {
  auto shape = in.take_any({"32x32b", "16x32bx2", "16x64b", "16x128b", "16x256b"});
  u32 parts = 1 + (in.take_any({"pack::16b", "unpack::16b"}) != "");
  in.take_prefixed("x"), in.take("b32");
  Operand address = in.operands[!writes];
  auto regs = (writes ? in.operands.back() : in.operands[0]).regs;
  u32 second_half = shape == "16x32bx2" ? in.operands.at(writes ? 1 : 2).value : 0;
  std::vector<u32> offsets;
  for (u32 i = 0; i < regs.size(); i++)
    for (u32 lane = 0; lane < LANES; lane++) {
      auto place = [&](u32 row, u32 column) {
        offsets.push_back((row << 16) + column * parts + lane / 16 * second_half);
      };
      if (shape == "32x32b")
        place(lane, i);
      else if (shape == "16x32bx2")
        place(lane % 16, i);
      else if (shape == "16x64b")
        place(lane / 4 + lane % 2 * 8, lane / 2 % 2 + 2 * i);
      else if (shape == "16x128b")
        place(lane / 4 + i % 2 * 8, lane % 4 + i / 2 * 4);
      else
        place(lane / 4 + i / 2 % 2 * 8, i % 2 + lane % 4 * 2 + i / 4 * 8);
    }
  return [=](Warp& warp, Mask lanes) {
    require_all(lanes);
    Races* races = warp.begin_access(THREADS, writes);
    u32 base = warp[address.regs[0]][0] + address.value;
    for (size_t i = 0; i < offsets.size(); i++) {
      if ((base + offsets[i]) >> 21 != u32(warp.index % 4))
        throw Fault("a warp leaves its rows of tensor memory");
      u32 *cell = cells(*warp.block, base + offsets[i], parts), &value = warp[regs[i / LANES]][i % LANES];
      if (races) races->touch((u8*)cell, 4 * parts, writes && parts == 1 ? (u8*)&value : nullptr);
      if (!writes)
        value = parts == 1 ? cell[0] : (cell[0] & 0xffff) | cell[1] << 16;
      else if (parts == 1)
        cell[0] = value;
      else
        cell[0] = value & 0xffff, cell[1] = value >> 16;
    }
  };
}

SharedMatrix described(u64 bits) {
  constexpr u32 SPANS[] = {16, 0, 128, 0, 64, 0, 32, 0};
  if (bits >> 49 & 15 || !SPANS[bits >> 61]) throw Unsupported("this matrix descriptor");
  auto field = [&](int at) { return u32(bits >> at & 0x3fff) << 4; };
  return {field(0), field(16), field(32), SPANS[bits >> 61]};
}

struct Product {
  u32 to, shape;  // The second is the instruction descriptor.
  u64 a, b;
  bool a_in_tensor_memory, accumulates;
  Elements a_type, b_type;

  int rows() const { return (shape >> 24 & 31) * 16; }
  int columns() const { return (shape >> 17 & 63) * 8; }
  // Of 64 rows, each warp's quarter of tensor memory has 16.
  u32 row_offset(int row) const { return (rows() == 64 ? row / 16 * 32 + row % 16 : row) << 16; }

  void read(Block& block, Races* races, float* left, float* right) const {
    described(b).read(block, races, b_type, shape >> 16 & 1, 0, columns(), right);
    if (!a_in_tensor_memory) return described(a).read(block, races, a_type, shape >> 15 & 1, 0, rows(), left);
    for (int row = 0; row < rows(); row++)
      a_type.widen(cells(block, a + row_offset(row), 8), 8, left + row * 32 / a_type.bytes);
  }

  void touch(Warp& warp) const {
    Block& block = *warp.block;
    float left[ROWS * 32], right[256 * 32];
    read(block, warp.begin_access(PRODUCTS, false, Proxy::async), left, right);
    warp.begin_access(PRODUCTS, false);
    for (int row = 0; a_in_tensor_memory && row < rows(); row++)
      block.races->touch((u8*)cells(block, a + row_offset(row), 8), 32);
    warp.begin_access(PRODUCTS, true);
    for (int row = 0; row < rows(); row++)
      block.races->touch((u8*)cells(block, to + row_offset(row), columns()), 4 * columns());
  }

  void run(Block& block) const {
    using Floats = float __attribute__((vector_size(64), aligned(4)));
    const int depth = 32 / a_type.bytes, m = rows(), n = columns();
    alignas(64) float left[ROWS * 32], given[256 * 32], right[32][256 + 16];
    read(block, nullptr, left, given);
    bool a_transposed = shape >> 15 & 1, b_transposed = shape >> 16 & 1, is_integer = (shape >> 4 & 3) == 2;
    for (int k = 0; k < depth; k++)
      if (b_transposed)
        std::copy_n(given + k * n, n, right[k]);
      else
        for (int column = 0; column < n; column++) right[k][column] = given[column * depth + k];
    const int row_step = a_transposed ? 1 : depth, k_step = a_transposed ? m : 1;
    for (int row = 0; row < m; row += 8) {
      alignas(64) float sums[8][256];
      for (int column = 0; column < n; column += 16) {
        Floats held[8] = {};
        for (int k = 0; k < depth; k++)
#pragma GCC unroll 8
          for (int i = 0; i < 8; i++)
            held[i] += *(Floats*)&right[k][column] * left[(row + i) * row_step + k * k_step];
        for (int i = 0; i < 8; i++) *(Floats*)&sums[i][column] = held[i];
      }
      for (int i = 0; i < 8; i++) {
        u32* total = cells(block, to + row_offset(row + i), n);
        if (!accumulates) std::fill_n(total, n, 0);
        if (is_integer)
          for (int column = 0; column < n; column++) total[column] += i32(sums[i][column]);
        else
          for (int column = 0; column < n; column++)
            total[column] = bits_of(float_of(total[column]) + sums[i][column]);
      }
    }
  }
};

Step product(Instruction& in) {
  static const std::map<std::string, std::vector<std::string>> TYPES = {{"kind::f16", {"f16", "bf16"}},
                                                                        {"kind::tf32", {"", "", "tf32"}},
                                                                        {"kind::f8f6f4", {"e4m3", "e5m2"}},
                                                                        {"kind::i8", {"u8", "s8"}}};
  if (in.operands.size() != 5) return {};
  return [types = TYPES.at(in.take_prefixed("kind::")), operands = in.operands](Warp& warp, Mask lanes) {
    each_lane(lanes, [&](int lane) {
      auto value = [&](int i) { return warp.value(operands[i].regs[0], lane); };
      u32 shape = value(3);
      if (shape >> 13 & 3 || !(shape >> 4 & 3) || shape & 4) throw Unsupported("this instruction descriptor");
      bool by_address = !operands[1].regs[0].wide;
      Product product{u32(value(0) + operands[0].value),
                      shape,
                      value(1) + (by_address ? operands[1].value : 0),
                      value(2),
                      by_address,
                      bool(value(4) & 1),
                      elements_of(types.at(shape >> 7 & 7)),
                      elements_of(types.at(shape >> 10 & 7))};
      if ((product.rows() != 64 && product.rows() != 128) || product.columns() > 256)
        throw Fault("tcgen05.mma's shape");
      if (warp.block->races) product.touch(warp);
      warp.block->in_flight.push_back([product, block = warp.block] { product.run(*block); });
    });
  };
}

// An arrival, once the products before it have run.
void commit(Warp& warp, u32 address) {
  Block& block = *warp.block;
  Clock clock;
  warp.groups[PRODUCTS].committed++;
  if (block.races)
    block.races->release(warp.index, clock),
        clock.seen[warp.agent(PRODUCTS)] = warp.groups[PRODUCTS].committed;
  block.in_flight.push_back([=, &block] {
    Mbarrier& barrier = block.mbarrier_at(address);
    barrier.pending--, barrier.arriving.join(clock);
    block.advance(barrier);
  });
}

}  // namespace

Step decode_tensor_memory(Instruction& in) {
  if (in.name != "tcgen05") return {};
  in.take("cta_group::1"), in.take("aligned");
  in.collective = in.take("sync");
  if (in.take("ld")) return transfer(in, false);
  if (in.take("st")) return transfer(in, true);
  if (in.take("mma")) return product(in);
  in.take_any({"shared::cta", "shared::cluster"}), in.take_type();
  if (in.take("alloc"))
    return [to = in.operands[0], columns = in.reg(1)](Warp& warp, Mask) {
      require_grid_wait(warp, "tensor memory allocated");
      allocate(warp, warp[to.regs[0]][0] + to.value, warp[columns][0]);
    };
  if (in.take("commit") && in.take("mbarrier::arrive::one"))
    return [to = in.operands[0]](Warp& warp, Mask lanes) {
      each_lane(lanes, [&](int lane) { commit(warp, warp[to.regs[0]][lane] + to.value); });
    };
  if (in.take_any({"dealloc", "relinquish_alloc_permit", "wait::ld", "wait::st", "fence::before_thread_sync",
                   "fence::after_thread_sync"}) == "")
    return {};
  return [](Warp&, Mask) {};
}
