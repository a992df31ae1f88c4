// Turns the arguments that name layers into a list of problems.
#pragma once

#include <string>
#include <vector>

#include "commands.hpp"

namespace faltung::cli {

struct Jobs {
  std::vector<Layer> layers;
  std::vector<Omission> left_out;
};

/// Throws InvalidArgument when nothing is left to do.
Jobs load_jobs(const LayerArguments& arguments, Device device);

/// A line for each reason, with the names that it holds for.
std::vector<std::string> describe(const std::vector<Omission>& left_out);

/// "resnet50.l1 forward bf16 nhwc", or the text form for a layer without a name.
std::string label_of(const Layer& job);

}  // namespace faltung::cli
