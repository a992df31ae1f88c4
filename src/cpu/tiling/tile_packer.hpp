// Carries windows of tensors into tiles of the compute type, and finished sums back.
#pragma once

#include <optional>

#include "cpu/kernels/finish.hpp"
#include "cpu/kernels/move.hpp"
#include "cpu/tiling/volume.hpp"

namespace faltung::cpu {

/// Where sums end up. `bias` has the axes of `tensor`, and a size of 1 on those of the pixels.
struct Destination {
  Volume tensor;
  std::optional<Volume> bias;
  Epilogue epilogue;
  /// What beta multiplies, if that is not in `tensor` any more.
  std::optional<Volume> old = {};

  /// Whether the sums are the result as they are.
  bool is_plain() const {
    return epilogue.alpha == 1 && epilogue.beta == 0 && epilogue.activation == Activation::none &&
           !bias;
  }
};

class TilePacker {
 public:
  TilePacker(DType dtype, DType arithmetic);

  /// A tile of the window in `room`, with zeros where that leaves the tensor.
  Volume load(const Volume& tensor, const Window& window, const Arrangement& arrangement,
              Pointer room) const;

  /// The same into a tile, or a part of one, that has the window's size.
  void load(const Volume& tensor, const Window& window, const Volume& tile) const;

  /// The window itself if kernels can use it as they would such a tile, or else a tile in `room`.
  Volume fetch(const Volume& tensor, const Window& window, const Arrangement& arrangement,
               Pointer room) const;

  /// Where to sum a window of the destination: in place if that can be, or else in `room`.
  Volume place_for_sums(const Destination& destination, const Window& window,
                        const Arrangement& arrangement, Pointer room) const;

  /// Applies the epilogue, and stores what lies inside the tensor. `room` is as large as two tiles
  /// of sums. The fastest axis of `sums` has whole vectors.
  void deliver(const Volume& sums, const Arrangement& arrangement, const Destination& destination,
               const Window& window, Pointer room) const;

  /// Adds one tile to another that is laid out alike.
  void add(Pointer terms, const Volume& sums) const;

 private:
  std::optional<Volume> in_place(const Volume& tensor, const Window& window, Axis fastest) const;
  void finish(const Volume& sums, const Arrangement& arrangement, const Destination& destination,
              const Window& window, Pointer room) const;

  bool converts_;
  MoveKernels moves_;
  FinishKernel finish_;
};

}  // namespace faltung::cpu
