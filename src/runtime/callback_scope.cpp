#include "runtime/callback_scope.hpp"

#include <algorithm>
#include <utility>

namespace faltung {
namespace {

thread_local int present_depth = 0;

}  // namespace

int callback_depth() noexcept { return present_depth; }

CallbackScope::CallbackScope(int depth)
    : outer_(std::exchange(present_depth, std::max(present_depth, depth + 1))) {}

CallbackScope::~CallbackScope() { present_depth = outer_; }

}  // namespace faltung
