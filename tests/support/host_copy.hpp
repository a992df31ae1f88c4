// The rewrites' copy on the host, so that they can be tested without a GPU.
#pragma once

#include "algorithm/copy.hpp"

namespace faltung::test {

Copy plan_host_copy(const CopySpec& spec);

}  // namespace faltung::test
