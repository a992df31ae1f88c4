// Tells calls that come from inside the caller's own callbacks, while the engine holds locks.
#pragma once

namespace faltung {

/// 0, or inside one of the caller's callbacks, one more than the depth of the EngineContext that
/// called it.
int callback_depth() noexcept;

class CallbackScope {
 public:
  explicit CallbackScope(int depth = callback_depth());
  CallbackScope(const CallbackScope&) = delete;
  CallbackScope& operator=(const CallbackScope&) = delete;
  ~CallbackScope();

 private:
  int outer_;
};

}  // namespace faltung
