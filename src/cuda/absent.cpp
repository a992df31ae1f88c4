// Stands in for the CUDA back end in a build without the toolkit.
#include "cuda/cuda.hpp"
#include "problem/checked.hpp"

namespace faltung::cuda {

Census find_devices() { return {{}, "this build was made without the CUDA toolkit"}; }

OpenDevice open_device(int index, KernelCache& /*kernels*/) {
  reject("the device is cuda:{}, expected cpu: {}", index, find_devices().reason);
}

StreamingPass plan_streaming(Backend& /*backend*/, const StreamingOp& /*op*/) {
  throw Error(find_devices().reason);
}

}  // namespace faltung::cuda
