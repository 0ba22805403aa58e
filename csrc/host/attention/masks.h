// What runs ahead of attention with a mask: the mask's map, and the order of the tiles. Neither changes a
// result, so a launch does without whatever its plan has no room for.
#pragma once

#include "hip/attention/mask_map_args.h"
#include "hipattn/attention.h"

namespace hipattn::host {

// It has no workgroups where the map can't pay.
Launch mask_map_launch(const AttentionInputs& inputs, const Device& device);
int64_t mask_map_bytes(const Launch& launch, const Device& device);
// Sets `args.mask_map`.
void enqueue_mask_map(const AttentionInputs& inputs, Launch launch, void* workspace,
                      kernels::AttentionArgs& args, Queue& queue);

// A launch's tiles of queries, or of keys, for each head.
struct OwnedTiles {
  int64_t count;
  int rows;
  bool owns_keys;
};

// It has no workgroups where the masks leave all tiles the same work, or too few for their order to matter.
Launch tile_order_launch(const AttentionInputs& inputs, const Device& device, const OwnedTiles& tiles);
int64_t tile_order_bytes(const Launch& launch, const OwnedTiles& tiles);
kernels::TileOrder enqueue_tile_order(const AttentionInputs& planned, const Launch& launch,
                                      const OwnedTiles& tiles, const kernels::AttentionArgs& args,
                                      void* workspace, Queue& queue);

// Whether each query head should have tiles of `tile_rows` to itself, since the masks differ by head.
bool unpacks_heads(const AttentionInputs& inputs, int tile_rows);

// A call as its tiles see it: with unpacked heads, each query head seems to have a key head of its own.
template <class Params>
class AsTiled {
 public:
  AsTiled(const Params& params, bool unpacks_heads) : params_(params) {
    if (!unpacks_heads) return;
    Params& unpacked = unpacked_.emplace(params);
    for (TensorView<4>* view : {&unpacked.k, &unpacked.v}) {
      if (view->size[2] == 1) view->stride[2] = 0;
      view->size[2] = params.q.size[2];
    }
  }

  const Params& operator*() const { return unpacked_ ? *unpacked_ : params_; }

 private:
  const Params& params_;
  std::optional<Params> unpacked_;
};

void unpack_heads(const AttentionInputs& inputs, kernels::AttentionArgs& args);

}  // namespace hipattn::host
