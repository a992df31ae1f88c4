// How oneDNN writes a convolution, in benchdnn's lists and in its log. Each function throws
// InvalidArgument for what Faltung cannot run.
#pragma once

#include <string_view>

#include "problem/importers/importers.hpp"

namespace faltung {

/// The start of a descriptor, such as mb8ic3oc64ih224kh7sh2ph3n"stem".
bool starts_like_descriptor(std::string_view text);
/// Its fields include `y`. A `batch` above 0 replaces the descriptor's.
LayerRecord read_descriptor(std::string_view descriptor, bool is_transposed,
                            std::int64_t batch = 0);

/// Of the input, the filter and the output, or one for all.
void set_types(LayerRecord& record, const std::vector<std::string_view>& types);

/// For such tags as abx and nhwc. "any" leaves a tensor to the defaults.
void set_image_tags(LayerRecord& record, std::string_view input, std::string_view output);
void set_filter_tag(LayerRecord& record, std::string_view tag);

/// Takes as many of "sum:0.5+relu" as the epilogue can do, and returns the rest.
std::string_view set_post_ops(LayerRecord& record, std::string_view post_ops);

}  // namespace faltung
