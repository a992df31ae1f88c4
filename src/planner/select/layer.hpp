// A layer is a problem whatever its batch and image size. Its shapes can share a ranking.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "faltung/problem.hpp"
#include "runtime/backend.hpp"

namespace faltung {

/// The text form, with a star for all that follows from the sizes, and for the values of alpha,
/// beta and gamma. It is part of the store's keys.
std::string layer_text(const Problem& problem);

/// The batch, then the image's size on each axis.
std::vector<std::int64_t> sizes_of(const Problem& problem);

/// Two shapes are near each other when this is at most 1.
double distance_between(std::span<const std::int64_t> first, std::span<const std::int64_t> second);

Problem with_batch(const Problem& problem, std::int64_t batch);

WorkSize work_of(const Problem& problem);

/// At the device's peak rates.
double least_seconds_of(const Problem& problem, const Backend& backend);

/// The same layer with its batch halved, and then its image, until it is no larger than `largest`
/// or would be too small to stand for the problem.
Problem reduced(Problem problem, WorkSize largest);

}  // namespace faltung
