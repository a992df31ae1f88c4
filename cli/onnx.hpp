// ONNX models as lists of layers. The Python package reads them, with ONNX's own shape inference.
#pragma once

#include <string>

#include "commands.hpp"

namespace faltung::cli {

bool is_onnx(const std::string& source);

/// In the text form, with the passes that the arguments ask for. Throws InvalidArgument.
std::string layers_of_onnx(const std::string& path, const LayerArguments& arguments,
                           std::vector<Omission>& left_out);

}  // namespace faltung::cli
