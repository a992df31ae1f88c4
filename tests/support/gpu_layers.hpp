// Layers with a config each, which together reach the paths of some GPU kernels. They have no type.
#pragma once

#include <string_view>
#include <vector>

namespace faltung::test {

struct PinnedLayer {
  std::string_view algorithm;
  std::string_view fields;
  std::string_view config;
};

/// With channels last and TF32.
inline bool takes_f32(std::string_view algorithm, std::string_view fields) {
  return algorithm != "banded" &&
         !(fields.starts_with("backward_filter") &&
           (algorithm == "stacked" || algorithm == "pointwise" || algorithm == "regions"));
}

inline std::vector<PinnedLayer> pinned_layers() {
  return {
      {"stacked", "x=1x16x70x17x3 w=24x16x3x3x3 pad=1 bias=1 activation=relu",
       "tile=1x1x8x16,channels=16,teams=2,columns=24"},
      {"stacked", "backward_data x=1x19x5x9x18 w=16x19x2x3x2 pad=2x0x1 dilation=1x2x3 beta=1",
       "tile=1x1x8x8,channels=16,teams=3,columns=16"},
      {"stacked", "x=19x16x8x10 w=64x16x3x3 pad=1", "tile=8x1x1x8,channels=16,teams=2,columns=64"},
      {"stacked", "x=1x20x7x150 w=9x20x5x2 pad=-1x1",
       "tile=1x1x1x64,channels=32,teams=2,columns=16"},
      {"stacked", "backward_filter x=1x40x4x9x17 w=33x40x3x3x3 pad=1",
       "tile=1x2x8x16,channels=32,teams=2,columns=32"},
      {"stacked",
       "backward_filter x=1x19x9x9x26 w=9x19x2x3x3 pad=0x0x3 dilation=1x2x3 beta=1 flip=1",
       "tile=1x4x8x8,channels=24,teams=2,columns=16"},
      {"stacked", "backward_filter x=2x32x2x4x32 w=16x32x3x3x3 pad=3x1x1",
       "tile=1x2x4x32,channels=32,teams=3,columns=32"},
      {"banded", "forward x=3x40x23x19 w=40x1x7x7 groups=40 pad=3 bias=1 activation=gelu",
       "tile=2x12x24,channels=32"},
      {"banded", "backward_data x=9x24x3x6x14 w=24x1x1x5x3 groups=24 pad=1x0x4 dilation=1x1x2",
       "tile=8x6x16,channels=24"},
      {"banded", "forward x=11x16x150 w=16x1x31 groups=16 pad=causal", "tile=1x9x128,channels=16"},
      {"banded", "backward_filter x=3x40x23x19 w=40x1x7x7 groups=40 pad=3",
       "tile=2x12x24,channels=32"},
      {"banded", "backward_filter x=8x16x6x14 w=16x1x3x8 groups=16 pad=4x1",
       "tile=8x12x16,channels=16"},
      {"banded", "backward_filter x=11x48x150 w=48x1x31 groups=48 pad=15",
       "tile=1x9x128,channels=48"},
      {"pointwise", "backward_data x=3x4x23x34 w=24x4x4x4 stride=4 beta=1 activation=relu",
       "columns=64,buffers=3"},
      {"pointwise", "backward_data x=2x8x5x10x7 w=16x8x2x1x3 stride=2x2x3", "columns=48,buffers=3"},
      {"regions", "forward x=3x72x13x11 w=40x72x3x3 pad=4 dilation=4 bias=1 beta=1 activation=relu",
       "columns=40"},
      {"regions", "forward x=9x16x40x37 w=136x16x3x2 pad=1x9 stride=2x1 dilation=1x3 flip=1",
       "columns=8"},
      {"regions", "forward x=1x24x5x6x7 w=16x24x3x3x3 pad=1", "columns=16"},
      {"regions", "forward x=2x16x300 w=264x16x40 pad=-1 stride=7", "columns=256"},
      {"regions", "backward_data x=5x136x9x17 w=24x136x3x3 pad=6x2 dilation=6x2 beta=-1",
       "columns=136"},
      {"regions", "forward x=3x128x9x11 w=88x128x3x3 pad=3x1 dilation=3x1 flip=1", "columns=48"},
      {"regions", "backward_data x=3x88x9x11 w=128x88x3x3 pad=1x4 dilation=1x4", "columns=80"},
      {"regions", "backward_data x=2x16x33 w=32x16x5 pad=-2 dilation=3", "columns=16"},
      {"regions", "backward_filter x=40x136x9x11 w=24x136x3x3 pad=12x2 dilation=12x2",
       "columns=24"},
      {"regions", "backward_filter x=2x16x6x9x8 w=72x16x2x3x3 pad=0x1x1 stride=1x2x1 beta=1 flip=1",
       "columns=8"},
      {"regions", "backward_filter x=1x40x7x9 w=16x40x5x4 pad=0x1", "columns=16"},
      {"dots",
       "forward x=5x3x31x45 w=3x1x29x40 groups=3 stride=7x3 pad=40x20 bias=1 beta=1 "
       "activation=gelu",
       "axis=3,threads=32,lanes=16"},
      {"dots", "forward x=1x70x4x5x6 w=10x35x2x3x2 groups=2 pad=1x-1x0 dilation=3x1x2 flip=1",
       "axis=4,threads=256,lanes=64"},
      {"dots", "backward_data x=3x2x300 w=3x2x90 pad=50 dilation=2 bias=1",
       "axis=3,threads=64,lanes=64"},
      {"dots",
       "backward_filter x=3x10x40x33 w=4x5x7x3 groups=2 stride=2x1 pad=9x1 dilation=3x1 beta=-1 "
       "flip=1",
       "axis=2,threads=128,lanes=4"},
      {"dots",
       "backward_data x=6x5x45x37 w=5x1x31x11 groups=5 stride=6x3 pad=40x2 dilation=4x2 beta=2",
       "axis=2,threads=1,lanes=1"},
      {"dots", "backward_data x=2x6x200 w=20x3x40 groups=2 stride=5 pad=-3 dilation=3",
       "axis=4,threads=8,lanes=2"},
      {"implicit_mma", "forward x=3x70x11x9 w=140x35x3x3 groups=2 pad=1 bias=1 beta=1",
       "tile=128x128"},
      {"implicit_mma", "forward x=2x32x12x16 w=72x32x4x1 pad=2x0", "tile=128x64,unsplit"},
      {"implicit_mma", "backward_data x=2x136x13x12 w=40x136x4x3 stride=2x3 pad=2 flip=1",
       "tile=64x128"},
      {"implicit_mma", "backward_filter x=3x17x5x8x9 w=70x17x2x3x3 dilation=1x2x1 pad=1",
       "tile=64x64"},
      {"implicit_mma", "backward_filter x=3x24x20x16 w=40x24x7x1 pad=3x0 beta=1", "tile=128x32"},
      {"implicit_mma", "forward x=1x40x70 w=150x40x64", "tile=32x128"},
      {"implicit_mma", "backward_data x=2x5x300 w=9x5x101 pad=50", "tile=128x16"},
      {"overlap_add", "transposed x=2x34x24 w=34x1x64 stride=16 bias=1", "tile=128x64,axes=1"},
      {"overlap_add", "backward_data x=2x3x31x45 w=40x3x7x7 stride=7 beta=1", "tile=64x64,axes=3"},
      {"overlap_add",
       "backward_data x=2x6x7x37x40 w=10x3x2x5x4 groups=2 stride=1x4x6 dilation=1x6x5 pad=1x-1x9",
       "tile=128x32,axes=3"},
      {"overlap_add", "forward x=1x600x9x21 w=2x600x3x9 stride=1x2 pad=1x4 bias=1 activation=relu",
       "tile=128x32,axes=1"},
      {"overlap_add", "backward_data x=2x9x20x6x5 w=24x9x18x2x1 pad=0x1x0", "tile=128x128,axes=4"}};
}

}  // namespace faltung::test
