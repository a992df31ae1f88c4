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
  return algorithm != "banded" && !(fields.starts_with("backward_filter") &&
                                    (algorithm == "stacked" || algorithm == "pointwise"));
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
