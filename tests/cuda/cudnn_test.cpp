// What can be checked of the cuDNN algorithm without a GPU.
#include <gtest/gtest.h>

#include "cuda/vendor/cudnn/engines.hpp"
#include "cuda/vendor/cudnn/graph.hpp"

namespace faltung::cuda::cudnn {
namespace {

Problem with(const std::string& fields) { return Problem::parse("x=2x8x8x8 w=8x8x3x3 " + fields); }

TEST(Cudnn, NumericalNotesFollowTheMathPolicy) {
  const auto allows = [](cudnnBackendNumericalNote_t note, const char* fields) {
    return is_allowed(note, with(fields));
  };
  EXPECT_FALSE(allows(CUDNN_NUMERICAL_NOTE_TENSOR_CORE, ""));
  EXPECT_TRUE(allows(CUDNN_NUMERICAL_NOTE_TENSOR_CORE, "allow_tf32=1"));
  EXPECT_TRUE(allows(CUDNN_NUMERICAL_NOTE_TENSOR_CORE, "dtype=bf16"));
  EXPECT_FALSE(allows(CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS, "allow_tf32=1"));
  EXPECT_FALSE(allows(CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION, "dtype=f16"));
  EXPECT_TRUE(allows(CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION,
                     "dtype=f16 allow_half_accumulation=1"));
  EXPECT_TRUE(allows(CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC, ""));
  EXPECT_FALSE(allows(CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC, "deterministic=1"));
  EXPECT_FALSE(allows(CUDNN_NUMERICAL_NOTE_FFT, ""));
  EXPECT_FALSE(allows(CUDNN_NUMERICAL_NOTE_WINOGRAD, ""));
}

TEST(Cudnn, GetsUnevenPaddingOnlyWhereItIsEvenInEffect) {
  EXPECT_EQ(find_obstacle(with("stride=2 pad=1:0")), "");
  EXPECT_NE(find_obstacle(with("stride=2 pad=0:1")), "");
  EXPECT_NE(find_obstacle(with("pad=-1")), "");
}

}  // namespace
}  // namespace faltung::cuda::cudnn
