#include "faltung/layers.hpp"

#include "store/files.hpp"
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
                  "backward_filter x=1x2x8 w=2x2x3 bias=1", "backward_data x=1x1x4 w=1x1x1"));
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

TEST(Layers, TablesAsPandasSavesThem) {
  const char* table =
      ",Unnamed: 0,name,batch,in_channels,size,out_channels,kernel,stride,bias,time_ms,remarks\n"
      "0,0,1.0,8.0,3.0,\"(64, 32)\",16.0,3.0,2.0,True,0.5,\"checked,\nwith x=1 on Monday\"\n"
      "1,1,b,8.0,3.0,64.0,16.0,\"(3,)\",,False\n";
  EXPECT_THAT(texts_of(table), ElementsAre("forward x=8x3x64x32 w=16x3x3x3 stride=2 bias=1",
                                           "forward x=8x3x64 w=16x3x3"));
  EXPECT_EQ(parse_layers(table).front().name, "1.0");
  EXPECT_THAT(parsing_layers("batch,in_channels,size,out_channels,kernel\n1,1,8,1,3.5"),
              is_rejected_with("'3.5'"));
  for (const std::string column :
       {"strides", "stride_h", "padding", "dilaton", "group", "data type"}) {
    EXPECT_THAT([&] { parse_layers("batch,in_channels,size,out_channels,kernel," + column); },
                is_rejected_with("'" + column + "'"));
  }
}

TEST(Layers, BenchdnnOptionsHoldUntilAReset) {
  EXPECT_THAT(
      texts_of(
          "--mode=P --dt=bf16,f32:f32:f32 --dir=BWD_WB --mb=8 --stag=axb ic2oc4iw9kw3\n"
          "--reset --dir=FWD_B --stag=nchw --dtag=nhwc --wtag=hwio --attr-post-ops=sum:2+relu\n"
          "ic2oc4ih3kh1",
          {}),
      ElementsAre("backward_filter x=8x2x9 w=4x2x3 dtype=bf16 layout=nhwc bias=1",
                  "backward_filter x=8x2x9 w=4x2x3 layout=nhwc bias=1",
                  to_string(Problem::parse("x=2x2x3x3 w=4x2x1x1 filter=hwio y_strides=36x1x12x4 "
                                           "bias=1 beta=2 activation=relu"))));
  EXPECT_THAT(parsing_layers("--strides=1x2 ic1oc1iw3kw1"), is_rejected_with("'--strides=1x2'"));
  EXPECT_THAT(parsing_layers("--dir=SIDEWAYS ic1oc1iw3kw1"), is_rejected_with("'SIDEWAYS'"));
  EXPECT_THAT(parsing_layers("--dt=u8:s8:u8 ic1oc1iw3kw1"), is_rejected_with("'u8:s8:u8'"));
  EXPECT_THAT(parsing_layers("--batch=other"), is_rejected_with("only in a file"));
}

TEST(Layers, BenchdnnDeconvolutionsAreTransposed) {
  const Problem up = Problem::parse("transposed x=2x32x14x14 w=32x16x4x4 stride=2 pad=1");
  for (const char* list : {"--deconv mb2_ic32oc16_ih14oh28kh4sh2ph1",
                           "--deconv ic32oc16ih14kh4sh2ph1", "--deconv ic32oc16ih14oh28kh4sh2"})
    EXPECT_THAT(texts_of(list), ElementsAre(to_string(up))) << list;
  EXPECT_THAT(
      texts_of("--deconv --dir=BWD_D,BWD_WB g2ic4oc6iw5kw2sw2", {}),
      ElementsAre("forward x=2x6x10 w=4x3x2 stride=2 groups=2",
                  "backward_filter x=2x6x10 w=4x3x2 stride=2 groups=2", "backward_bias y=2x6x10"));
}

TEST(Layers, WhatCannotRunIsLeftOutAloud) {
  std::vector<std::string> names;
  EXPECT_THAT(texts_of("--dt=s8,f16 --attr-post-ops=clip:0:6 ic1oc1iw3kw1n\"a\" --reset "
                       "--stag=aBx16b ic1oc1iw3kw1",
                       {.passes = {Pass::forward},
                        .omit = [&](const Omission& one) { names.push_back(one.name); }}),
              ElementsAre("forward x=2x1x3 w=1x1x1 dtype=f16"));
  EXPECT_THAT(names, ElementsAre("a", "the post-ops of a", "ic1oc1iw3kw1"));
}

TEST(Layers, TheLogOfOnednn) {
  const std::string run =
      "epoch 1: "
      "onednn_verbose,v1,primitive,exec,cpu,convolution,brg_conv_fwd:avx2,forward_training,"
      "src:f32::blocked:acdb::f0 wei:f32:a:blocked:aBdec16b::f0 bia:f32:a:blocked:a::f0 "
      "dst:f32::blocked:acdb::f0,"
      "attr-scratchpad:user attr-post-ops:eltwise_relu,alg:convolution_direct,"
      "g2mb4_ic16oc32_ih20oh20kh3sh1dh1ph2_iw24ow24kw3sw1dw1pw2,7.9\n";
  const std::string older =
      "onednn_verbose,exec,cpu,deconvolution,conv:any+jit:avx2,backward_weights,src_bf16::blocked:"
      "aBcd8b:f0 "
      "wei_bf16::blocked:BAcd8a8b:f0 bia_undef::undef::f0 "
      "dst_bf16::blocked:aBcd8b:f0,,alg:deconvolution_direct,"
      "mb4_ic16oc8_ih20oh40kh4sh2dh0ph1_iw24ow48kw4sw2dw0pw1,0.1\n";
  EXPECT_THAT(
      texts_of("onednn_verbose,v1,info,cpu,isa:Intel AVX2\nloss=0.3\n" + run + older + run, {}),
      ElementsAre("forward x=4x16x20x24 w=32x8x3x3 pad=2 dilation=2 groups=2 layout=nhwc bias=1 "
                  "activation=relu",
                  "backward_filter x=4x8x40x48 w=16x8x4x4 stride=2 pad=1 dtype=bf16"));
  EXPECT_THAT([&] { parse_layers(run + run.substr(0, 150)); },
              is_rejected_with("line 2", "cut short"));
}

TEST(Layers, CommandsOfMiopenDriver) {
  EXPECT_THAT(
      texts_of("MIOpen(HIP): Command [LogCmdConvolution] ./bin/MIOpenDriver convbfp16 -n 8 -c 6 -H "
               "9 -W 10 -k 4 -y 3 -x 1 "
               "-p 1 -q 0 -u 2 -v 1 -l 1 -j 1 --in_layout NHWC --fil_layout NHWC --out_layout NHWC "
               "-m conv -g 2 -F 6 -t 1\n"
               "# MIOpenDriver conv -n 1\n"
               "./MIOpenDriver conv --spatial_dim 3 -n 1 -c 2 -k 4 --in_d 5 -H 5 -W 5 \\\n"
               "  -m trans -# 2 -u 2 -v 2 -Y 1 -F 1 | tee log\n",
               {}),
      ElementsAre(
          "backward_data x=8x6x9x10 w=4x3x3x1 stride=2x1 pad=1x0 groups=2 dtype=bf16 layout=nhwc",
          "backward_filter x=8x6x9x10 w=4x3x3x1 stride=2x1 pad=1x0 groups=2 dtype=bf16 layout=nhwc",
          to_string(
              Problem::parse("transposed x=1x2x5x5x5 w=2x4x3x3x3 stride=2 output_padding=0x1x0"))));
  EXPECT_THAT(parsing_layers("MIOpenDriver convint8 -n 1"), is_rejected_with("'int8'"));
  EXPECT_THAT(parsing_layers("MIOpenDriver conv --new_flag 1"), is_rejected_with("'--new_flag'"));
  EXPECT_THAT(texts_of("x=1x1x4 w=1x1x1 # from MIOpenDriver conv"),
              ElementsAre("forward x=1x1x4 w=1x1x1"));
}

// cuDNN 9.19 wrote it, for both of its interfaces.
TEST(Layers, TheLogOfCudnn) {
  const std::string log = read_whole(FALTUNG_FIXTURES "/cudnn.log", 1U << 20U).value_or("");
  const std::string layer = " x=2x8x9x10 w=6x4x3x3 stride=2x1 pad=1x0 groups=2 ";
  std::vector<std::string> expected;
  for (const char* kind : {"dtype=bf16 layout=nhwc", "allow_tf32=1"}) {
    for (const char* pass : {"forward", "backward_data", "backward_filter"})
      expected.push_back(pass + layer + kind);
  }
  expected.push_back("forward" + layer + "bias=1 activation=relu allow_tf32=1");
  EXPECT_EQ(texts_of(log, {}), expected);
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
