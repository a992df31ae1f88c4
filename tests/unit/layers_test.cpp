#include "faltung/layers.hpp"

#include "support/expectations.hpp"
#include "support/public_shapes.hpp"

namespace faltung::test {
namespace {

using testing::ElementsAre;

std::vector<std::string> texts_of(std::string_view contents,
                                  const LayerOptions& options = {{Pass::forward}}) {
  std::vector<std::string> texts;
  for (const Layer& layer : parse_layers(contents, options))
    texts.push_back(to_string(layer.problem));
  return texts;
}

auto parsing_layers(const char* contents) {
  return [contents] { parse_layers(contents); };
}

TEST(Layers, ALineWithNoPassGivesAllThree) {
  EXPECT_THAT(
      texts_of("# stem\nx=1x2x8 w=2x2x3 bias=1\n\nbackward_data x=1x1x4 w=1x1x1 # last\n", {}),
      ElementsAre("forward x=1x2x8 w=2x2x3 bias=1", "backward_data x=1x2x8 w=2x2x3",
                  "backward_filter x=1x2x8 w=2x2x3", "backward_data x=1x1x4 w=1x1x1"));
}

TEST(Layers, OptionsFillInFilterAndReplace) {
  EXPECT_THAT(texts_of("x=1x2x8 w=2x2x3\nx=1x2x8 w=2x2x3 dtype=f64\nforward x=1x1x4 w=1x1x1",
                       {{Pass::backward_bias}, "dtype=f16", 5}),
              ElementsAre("backward_bias y=5x2x6 dtype=f16", "backward_bias y=5x2x6 dtype=f64"));
}

TEST(Layers, TablesHaveNamesAndACpuBatch) {
  const char* table =
      "name\tfamily\tbatch\tin_channels\tsize\tout_channels\tkernel\tpad\tgroups\tcpu_batch\n"
      "dw\tdepthwise\t64\t8\t9x9\t8\t3\t2:0\t8\t4\n"
      "huge\tdense\t2\t1\t5\t1\t3\t\t\t0\n";
  EXPECT_EQ(parse_layers(table).at(2).name, "dw");
  EXPECT_EQ(parse_layers(table).at(3).family, "dense");
  EXPECT_THAT(texts_of(table), ElementsAre("forward x=64x8x9x9 w=8x1x3x3 pad=2:0 groups=8",
                                           "forward x=2x1x5 w=1x1x3"));
  EXPECT_THAT(texts_of(table, {.passes = {Pass::forward}, .device = Device::cpu()}),
              ElementsAre("forward x=4x8x9x9 w=8x1x3x3 pad=2:0 groups=8"));
}

TEST(Layers, TablesAsSpreadsheetsSaveThem) {
  const char* table =
      "\xef\xbb\xbfMy layers;;\r\n\r\nName;Batch;In_Channels;Size;Out_Channels;Kernel;\r\n"
      "\"a;\"\"b\"\"\"; 2 ;3;8X8;4;3x1;\r\n;;;;;;\r\n";
  EXPECT_THAT(texts_of(table), ElementsAre("forward x=2x3x8x8 w=4x3x3x1"));
  EXPECT_EQ(parse_layers(table).front().name, "a;\"b\"");
}

TEST(Layers, BenchdnnDescriptors) {
  EXPECT_THAT(
      texts_of("--reset # options\nic3oc64ih224kh7sh2ph3 ic16oc16ih56oh28kh3sh2\n"
               "mb1_ic8oc8_\\\nih56oh28kh1sh2n\"down\"\ng4ic16oc16iw10kw3dw1\n"
               "ic2oc2id8kd3pd1 ic1oc1iw9ow2kw3pw0"),
      ElementsAre("forward x=2x3x224x224 w=64x3x7x7 stride=2 pad=3:2",
                  "forward x=2x16x56x56 w=16x16x3x3 stride=2 pad=0:1",
                  "forward x=1x8x56x56 w=8x8x1x1 stride=2",
                  "forward x=2x16x10 w=16x4x3 dilation=2 groups=4",
                  "forward x=2x2x8x8x8 w=2x2x3x3x3 pad=1", "forward x=2x1x9 w=1x1x3 pad=0:-5"));
  EXPECT_EQ(parse_layers("ic1oc1iw3kw1n\"net:conv1*2\"").front().name, "net:conv1*2");
}

TEST(Layers, AnErrorNamesTheLineAndTheCause) {
  EXPECT_THAT(parsing_layers("x=1x1x8 w=1x1x3\n\nx=1x1x8 w=1x2x3"),
              is_rejected_with("line 3", "w (1x2x3)"));
  EXPECT_THAT(parsing_layers("ic1oc1iw3kw1\nic1oc1ih8kh3kw1"),
              is_rejected_with("line 2", "size 0"));
  EXPECT_THAT(parsing_layers("ic1oc1iw3zz1"), is_rejected_with("line 1", "'zz1'"));
  EXPECT_THAT(parsing_layers("batch,in_channels,size,kernel\n1,1,1,1"),
              is_rejected_with("line 1", "out_channels"));
  EXPECT_THAT(parsing_layers("batch,in_channels,size,out_channels,kernel,strid"),
              is_rejected_with("'strid'"));
  EXPECT_THAT(parsing_layers("batch,in_channels,size,out_channels,kernel,stride\n1,1,8,1,3"),
              is_rejected_with("line 2", "5 cells, expected 6"));
  EXPECT_THAT(parsing_layers("batch,in_channels,size,out_channels,kernel\n1,one,8,1,3"),
              is_rejected_with("line 2", "in_channels is 'one'"));
}

TEST(Layers, ListsPastTheLimitsAreRefused) {
  EXPECT_THAT([] { parse_layers("# a\nx=" + std::string(1 << 20, '1')); },
              is_rejected_with("line 2", "1048578 bytes, expected at most 1048576"));
  EXPECT_THAT([] { parse_layers(std::string(most_layer_list_bytes + 1, '\n')); },
              is_rejected_with("longer than 64 MiB"));
  std::string rows;
  for (int row = 0; row < 250'001; ++row) rows += "x\n";
  EXPECT_THAT([&] { parse_layers(rows); }, is_rejected_with("line 250001", "at most 250000"));
}

TEST(Layers, ReadsAllOfBenchdnnsFunctionalShapes) {
  const auto layers = functional_shapes({{Pass::forward}});
  if (!layers) GTEST_SKIP() << "FALTUNG_PUBLIC_DATA is not set";
  EXPECT_EQ(layers->size(), functional_shape_count);
}

}  // namespace
}  // namespace faltung::test
