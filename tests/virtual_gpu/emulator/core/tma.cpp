// cp.async.bulk.tensor, in tiled mode.
#include "lanes.h"

namespace {

// The real encoding is secret. This is what the virtual GPU's driver writes in its place.
struct TensorMap {
  u64 address, unused, type, swizzle;
  struct {
    u64 extent, box, stride;
  } axes[4];

  u32 item_bytes() const {
    constexpr u32 SIZES[] = {1, 2, 4, 4, 8, 8, 2, 4, 8, 2};
    if (type >= std::size(SIZES)) throw Unsupported("tensor map's type");
    return SIZES[type];
  }
  u32 span() const { return 16 << swizzle; }
  u32 row_bytes() const { return axes[0].box * item_bytes(); }
};

struct Box {
  TensorMap map;
  std::vector<i32> corner;
  u32 shared;

  u32 bytes() const {
    u32 count = map.item_bytes();
    for (size_t axis = 0; axis < corner.size(); axis++) count *= map.axes[axis].box;
    return count;
  }

  void validate(bool stores) const {
    if (map.row_bytes() % 16 || (map.swizzle && map.row_bytes() > map.span()))
      throw Fault("the driver refuses this box");
    if (map.swizzle && map.row_bytes() < map.span()) throw Unsupported("a box narrower than its swizzle");
    if (i64(corner[0]) * map.item_bytes() % 16) throw Fault("a box starts at a misaligned global address");
    for (size_t axis = 0; axis < corner.size(); axis++) {
      if (!map.axes[axis].extent || !map.axes[axis].box) throw Fault("the driver refuses an empty axis");
      if (stores && corner[axis] < 0) throw Fault("a box is stored at a negative coordinate");
    }
  }

  // Each 16 bytes of the box, with the place and the number of those that lie inside the tensor.
  template <class F>
  void each_piece(Block& block, bool stores, F visit) const {
    i64 row_bytes = map.row_bytes(), extent = map.axes[0].extent * map.item_bytes();
    for (u32 row = 0; row < bytes() / row_bytes; row++) {
      u64 start = map.address;
      bool inside = true;
      for (size_t axis = 1, rest = row; axis < corner.size(); rest /= map.axes[axis++].box) {
        i64 index = corner[axis] + i64(rest % map.axes[axis].box);
        inside &= index >= 0 && index < i64(map.axes[axis].extent);
        start += index * map.axes[axis].stride;
      }
      for (i64 offset = 0; offset < row_bytes; offset += 16) {
        i64 column = i64(corner[0]) * map.item_bytes() + offset;
        u32 count = inside && column >= 0 ? std::clamp<i64>(extent - column, 0, 16) : 0;
        visit(block.shared + swizzled(shared + row * row_bytes + offset, map.span()),
              count ? block.global_at(start + column, count, 16, stores) : nullptr, count);
      }
    }
  }

  void touch_global(Block& block, bool stores) const {
    each_piece(block, stores, [&](u8*, u8* global, u32 count) {
      if (count && block.is_written(global)) block.races->touch(global, count);
    });
  }
};

Box box_of(Warp& warp, int lane, const Operand& tensor, const Operand& shared, bool stores) {
  require_grid_wait(warp);
  Box box{*(TensorMap*)warp.block->global_at(warp.value(tensor.regs[0], lane), 128, 64, false)};
  for (size_t i = 1; i < tensor.regs.size(); i++) box.corner.push_back(warp[tensor.regs[i]][lane]);
  box.shared = warp[shared.regs[0]][lane] + shared.value;
  box.validate(stores);
  warp.block->shared_at(box.shared, box.bytes(), 128);
  return box;
}

// The destination holds poison until the copy lands.
void load(Warp& warp, const Box& box, u32 mbarrier) {
  Block& block = *warp.block;
  Mbarrier& barrier = block.mbarrier_at(mbarrier);
  if (block.races) {
    block.races->begin(warp.index, {barrier.agent, barrier.phase + 1, true, Proxy::async, warp.line});
    block.races->touch(block.shared + box.shared, box.bytes());
    block.races->begin(warp.index, {barrier.agent, barrier.phase + 1, false, Proxy::async, warp.line});
    box.touch_global(block, false);
  }
  std::memset(block.shared + box.shared, POISON, box.bytes());
  block.in_flight.push_back([=, &block] {
    box.each_piece(block, false, [](u8* shared, u8* global, u32 count) {
      std::memset(shared, 0, 16);
      if (count) std::memcpy(shared, global, count);
    });
    block.mbarrier_at(mbarrier).bytes -= box.bytes();
    block.advance(block.mbarrier_at(mbarrier));
  });
}

// Shared memory is read only when a wait retires the store.
void store(Warp& warp, const Box& box) {
  Block& block = *warp.block;
  if (Races* races = warp.begin_access(BULK_STORES, false, Proxy::async)) {
    races->touch(block.shared + box.shared, box.bytes());
    warp.begin_access(BULK_STORES, true);
    box.touch_global(block, true);
  }
  warp.bulk_stores.push_back({warp.groups[BULK_STORES].open(), [box, &block, line = warp.line] {
                                box.each_piece(block, true, [&](u8* shared, u8* global, u32 count) {
                                  if (count % 16)
                                    block.report("a bulk store is clipped inside 16 bytes", line);
                                  if (count) std::memcpy(global, shared, count);
                                });
                              }});
}

}  // namespace

Step decode_tma(Instruction& in) {
  if (in.name != "cp" || !in.take("async") || !in.take("bulk")) return {};
  if (in.take("commit_group")) return [](Warp& warp, Mask) { warp.groups[BULK_STORES].committed++; };
  if (in.take("wait_group"))
    return in.take("read"), [pending = in.operands[0].value](Warp& warp, Mask) {
      warp.wait(BULK_STORES, pending);
      for (auto& stores = warp.bulk_stores;
           !stores.empty() && stores[0].group <= warp.groups[BULK_STORES].retired; stores.pop_front())
        stores[0].finish();
    };
  if (!in.take("tensor")) return {};
  in.take_any({"1d", "2d", "3d"}), in.take("tile"), in.take("global"),
      in.take_any({"shared::cta", "shared::cluster"});
  in.take("cta_group::1"), in.take("L2::cache_hint");
  if (in.take("bulk_group"))
    return [operands = in.operands](Warp& warp, Mask lanes) {
      each_lane(lanes, [&](int lane) { store(warp, box_of(warp, lane, operands[0], operands[1], true)); });
    };
  in.take("mbarrier::complete_tx::bytes");
  return [operands = in.operands](Warp& warp, Mask lanes) {
    each_lane(lanes, [&](int lane) {
      load(warp, box_of(warp, lane, operands[1], operands[0], false),
           warp[operands[2].regs[0]][lane] + operands[2].value);
    });
  };
}
