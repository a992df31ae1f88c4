// Turns the arguments that name layers into a list of problems.
#pragma once

#include <string>
#include <vector>

#include "commands.hpp"

namespace faltung::cli {

/// Throws InvalidArgument when nothing is left to do.
std::vector<Layer> load_jobs(const LayerArguments& arguments, Device device);

/// "resnet50.l1 forward bf16 nhwc", or the text form for a layer without a name.
std::string label_of(const Layer& job);

}  // namespace faltung::cli
