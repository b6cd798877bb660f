// mma.sync and wgmma. A warp computes its 16 rows when it issues the instruction.
#include "lanes.h"
#include "operands.h"

namespace {

constexpr int MOST_DEPTH = 32, MOST_COLUMNS = 256;

// A matrix whose element (row, k) is at row * row_step + k * k_step.
struct Matrix {
  alignas(64) float values[MOST_COLUMNS * MOST_DEPTH];
  int row_step, k_step;
  float at(int row, int k) const { return values[row * row_step + k * k_step]; }
};

// Lane 4g + t of a register holds word t of 16 bytes of row g. Registers go down the rows, and then along K.
void from_registers(Warp& warp, const std::vector<Reg>& regs, int row_groups, Elements type, Matrix& matrix) {
  alignas(64) u32 raw[16][8];
  for (size_t i = 0; i < regs.size(); i++)
    for (int g = 0; g < 8; g++)
      std::memcpy(&raw[i % row_groups * 8 + g][i / row_groups * 4], warp[regs[i]] + 4 * g, 16);
  type.widen(raw, row_groups * 8 * 8, matrix.values);
  matrix.row_step = 32 / type.bytes, matrix.k_step = 1;
}

void from_shared(Warp& warp, Races* races, Reg reg, Elements type, bool transposed, int first, int count,
                 Matrix& matrix) {
  u64 bits = warp.value(reg, 0);
  for (int lane = 1; lane < LANES; lane++)
    if (warp.value(reg, lane) != bits) throw Fault("the lanes' matrix descriptors differ");
  if (bits >> 49 & 7) throw Unsupported("a descriptor's base offset");
  constexpr u32 SPANS[] = {16, 128, 64, 32};
  auto field = [&](int at) { return u32(bits >> at & 0x3fff) << 4; };
  SharedMatrix{field(0), field(16), field(32), SPANS[bits >> 62]}.read(*warp.block, races, type, transposed,
                                                                       first, count, matrix.values);
  matrix.row_step = transposed ? 1 : 32 / type.bytes, matrix.k_step = transposed ? count : 1;
}

// In lane 4g + t, register 4j + 2h + c is row g + 8h of column 8j + 2t + c.
void multiply(Warp& warp, const Matrix& a, const Matrix& b, int depth, const std::vector<Reg>& to,
              const std::vector<Reg>& from, bool accumulates, bool is_integer) {
  using Rows = float __attribute__((vector_size(64)));
  using Picks = i32 __attribute__((vector_size(64)));
  Rows left[MOST_DEPTH];
  for (int k = 0; k < depth; k++)
    for (int row = 0; row < 16; row++) left[k][row] = a.at(row, k);
  for (size_t j = 0; j < to.size() / 4; j++) {
    Rows sums[8] = {};
    for (int k = 0; k < depth; k++)
#pragma GCC unroll 8
      for (int column = 0; column < 8; column++) sums[column] += left[k] * b.at(8 * j + column, k);
    for (int i = 0; i < 4; i++) {
      Rows halves[2];
      for (int half = 0; half < 2; half++) {
        Picks picks = Picks{0, 16, 0, 16, 1, 17, 1, 17, 2, 18, 2, 18, 3, 19, 3, 19} + (i / 2 * 8 + half * 4);
        Rows low = __builtin_shuffle(sums[i % 2], sums[2 + i % 2], picks),
             high = __builtin_shuffle(sums[4 + i % 2], sums[6 + i % 2], picks);
        halves[half] =
            __builtin_shuffle(low, high, Picks{0, 1, 18, 19, 4, 5, 22, 23, 8, 9, 26, 27, 12, 13, 30, 31});
      }
      alignas(64) float sum[LANES];
      alignas(64) u32 total[LANES] = {};
      std::memcpy(sum, halves, sizeof sum);
      if (accumulates) std::memcpy(total, warp[from[4 * j + i]], sizeof total);
      if (is_integer)
        for (int lane = 0; lane < LANES; lane++) total[lane] += i32(sum[lane]);
      else
        for (int lane = 0; lane < LANES; lane++) total[lane] = bits_of(float_of(total[lane]) + sum[lane]);
      std::memcpy(warp[to[4 * j + i]], total, sizeof total);
    }
  }
}

// Lane 4g + t holds A's (g, t), B's (t, g), and the result's (g, 2t) and (g, 2t + 1). Further registers go
// down by eight rows, and then along K by four.
Step float64_product(Instruction& in) {
  in.take_prefixed("m");
  in.take("row");
  in.take("col");
  while (in.take("f64")) continue;
  auto to = in.operands[0].regs, a = in.operands[1].regs, b = in.operands[2].regs, from = in.operands[3].regs;
  return [=](Warp& warp, Mask lanes) {
    require_all(lanes);
    auto value = [&](Reg reg, int lane) { return std::bit_cast<double>(warp.value(reg, lane)); };
    size_t row_groups = to.size() / 2;
    double sums[4][LANES];
    for (size_t i = 0; i < to.size(); i++)
      for (int lane = 0; lane < LANES; lane++) {
        int row = lane / 4, column = lane % 4 * 2 + i % 2;
        sums[i][lane] = value(from[i], lane);
        for (size_t k = 0; k < 4 * b.size(); k++)
          sums[i][lane] +=
              value(a[k / 4 * row_groups + i / 2], 4 * row + k % 4) * value(b[k / 4], 4 * column + k % 4);
      }
    for (size_t i = 0; i < to.size(); i++)
      for (int lane = 0; lane < LANES; lane++) warp.set(to[i], lane, std::bit_cast<u64>(sums[i][lane]));
  };
}

Step product(Instruction& in) {
  if (in.name == "mma" && in.has("f64")) return float64_product(in);
  in.take_prefixed("m"), in.take("satfinite");
  auto result = in.take_type().name;
  Elements a_type = elements_of(in.take_type().name), b_type = elements_of(in.take_type().name);
  if (result != "f32" && result != "s32") return {};
  bool is_integer = result == "s32";
  auto to = in.operands[0].regs, left = in.operands[1].regs, right = in.operands[2].regs;
  if (in.name == "mma") {
    if (!in.take("row") || !in.take("col") || in.take_type().name != result || left.size() > 4) return {};
    return [=, from = in.operands[3].regs](Warp& warp, Mask lanes) {
      require_all(lanes);
      Matrix a, b;
      from_registers(warp, left, 2, a_type, a), from_registers(warp, right, 1, b_type, b);
      multiply(warp, a, b, right.size() * 16 / b_type.bytes, to, from, true, is_integer);
    };
  }
  for (size_t i = 4; i < std::min<size_t>(6, in.operands.size()); i++)
    if (in.operands[i].value != 1) throw Unsupported("a negated operand");
  bool a_transposed = in.operands.size() == 8 && in.operands[6].value;
  bool b_transposed = in.operands.size() >= 7 && in.operands.back().value;
  return [=, accumulates = in.reg(3)](Warp& warp, Mask lanes) {
    require_all(lanes);
    Races* races = warp.begin_access(PRODUCTS, false, Proxy::async);
    Matrix a, b;
    if (left.size() > 1)
      from_registers(warp, left, 2, a_type, a);
    else
      from_shared(warp, races, left[0], a_type, a_transposed, warp.index % 4 * 16, 16, a);
    from_shared(warp, races, right[0], b_type, b_transposed, 0, to.size() * 2, b);
    multiply(warp, a, b, 32 / b_type.bytes, to, to, warp[accumulates][0] & 1, is_integer);
    if (!races) return;
    for (Reg reg : to) warp.loans[reg.slot] = {warp.groups[PRODUCTS].open(), true};
    if (left.size() > 1)
      for (Reg reg : left) warp.loans[reg.slot] = {warp.groups[PRODUCTS].open(), false};
  };
}

}  // namespace

Step decode_mma(Instruction& in) {
  if (in.name != "mma" && in.name != "wgmma") return {};
  in.collective = true;
  in.take("sync"), in.take("aligned");
  if (in.name == "mma" || in.take("mma_async")) return product(in);
  if (in.take("fence")) return [](Warp&, Mask) {};
  if (in.take("commit_group")) return [](Warp& warp, Mask) { warp.groups[PRODUCTS].committed++; };
  if (in.take("wait_group"))
    return [pending = in.operands[0].value](Warp& warp, Mask) { warp.wait(PRODUCTS, pending); };
  return {};
}
