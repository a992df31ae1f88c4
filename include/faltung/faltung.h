// Faltung's C interface, over DLPack's DLTensor. It mirrors the C++ one, whose headers have the
// details.
//
// A struct that starts with `size` can grow. Start it from its INIT macro, and the program works
// with later releases. A null pointer to settings, a selection or options means the defaults.
#ifndef FALTUNG_FALTUNG_H
#define FALTUNG_FALTUNG_H

// NOLINTBEGIN(modernize-*,performance-enum-size,readability-identifier-naming): this is C.
#include <dlpack/dlpack.h>
#include <stddef.h>
#include <stdint.h>

#pragma GCC visibility push(default)
#ifdef __cplusplus
extern "C" {
#endif

typedef enum faltung_status {
  FALTUNG_OK = 0,
  /// A device, a library or the memory failed on valid input.
  FALTUNG_FAILED = 1,
  /// The input was bad, and no output was written.
  FALTUNG_INVALID_ARGUMENT = 2,
} faltung_status;

/// Why this thread's last failed call failed. Valid until its next one fails.
const char* faltung_last_error(void);

// ---- Engines. Each is safe to share between threads.

typedef struct faltung_engine faltung_engine;

typedef struct faltung_settings {
  size_t size;
  /// In the syntax of FALTUNG_STORE and FALTUNG_WORKSPACE_LIMIT. Null leaves it to the variable.
  const char* store;
  const char* workspace_limit;
  int64_t warmup_calls;
  /// Passed to the three functions, which any thread may call while the engine or a plan exists.
  void* context;
  void (*log)(void* context, const char* line);
  /// The source of workspace: memory aligned to 256 bytes, or null when there is no room.
  void* (*allocate)(void* context, size_t bytes, DLDevice device, void* stream);
  void (*release)(void* context, void* memory, DLDevice device);
  /// What that source holds unused. A budget that is a share counts it as free.
  size_t (*cached_bytes)(void* context, DLDevice device);
} faltung_settings;

#define FALTUNG_SETTINGS_INIT \
  {sizeof(faltung_settings), NULL, NULL, 0, NULL, NULL, NULL, NULL, NULL}

enum { FALTUNG_UNSET = -1 };
enum {
  FALTUNG_SELECT_HEURISTIC,
  FALTUNG_SELECT_TUNE,
  FALTUNG_SELECT_EXHAUSTIVE,
  FALTUNG_SELECT_DEFERRED
};
enum { FALTUNG_RETUNE_NEVER, FALTUNG_RETUNE_WHEN_FAR, FALTUNG_RETUNE_ALWAYS };
enum { FALTUNG_FORWARD, FALTUNG_BACKWARD_DATA, FALTUNG_BACKWARD_FILTER, FALTUNG_BACKWARD_BIAS };

/// A field that is FALTUNG_UNSET or null keeps the engine's value.
typedef struct faltung_selection {
  size_t size;
  int64_t mode;
  int64_t retune;
  double tuning_seconds;
  /// An algorithm's name for each pass, from FALTUNG_FORWARD on.
  const char* pins[4];
  int64_t strict;
  int64_t workspace_per_call;
} faltung_selection;

#define FALTUNG_SELECTION_INIT \
  {sizeof(faltung_selection), -1, -1, -1, {NULL, NULL, NULL, NULL}, -1, -1}

typedef struct faltung_statistics {
  size_t size;
  uint64_t cache_hits;
  uint64_t selections;
  uint64_t store_hits;
  uint64_t tunings;
  uint64_t compilations;
  uint64_t fallbacks;
  uint64_t barred;
  uint64_t unchecked;
  double selecting_seconds;
  uint64_t workspace_bytes;
  uint64_t peak_workspace_bytes;
} faltung_statistics;

#define FALTUNG_STATISTICS_INIT {sizeof(faltung_statistics), 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0}

faltung_status faltung_engine_create(const faltung_settings* settings, faltung_engine** created);
/// A handle to the same engine under another selection. Destroy both, in any order.
faltung_status faltung_engine_with(const faltung_engine* engine, const faltung_selection* selection,
                                   faltung_engine** created);
/// Null is allowed. Plans outlive their engine.
void faltung_engine_destroy(faltung_engine* engine);
faltung_status faltung_engine_statistics(const faltung_engine* engine, faltung_statistics* totals);
/// Tunes the problems that calls have met and that are still pending.
faltung_status faltung_engine_wait(faltung_engine* engine);
faltung_status faltung_engine_reset(faltung_engine* engine);

// ---- One call. Axes are batch, channels, space for an image, and output channels, input channels
// per group, space for a filter; the strides tell the layout. `stream` is a cudaStream_t or null.

enum { FALTUNG_PADDING_GIVEN, FALTUNG_PADDING_SAME, FALTUNG_PADDING_CAUSAL, FALTUNG_PADDING_FULL };
enum {
  FALTUNG_NO_ACTIVATION,
  FALTUNG_RELU,
  FALTUNG_GELU,
  FALTUNG_SILU,
  FALTUNG_LEAKY_RELU,
  FALTUNG_RELU6,
  FALTUNG_HARDSWISH,
  FALTUNG_GELU_TANH,
  FALTUNG_SIGMOID,
  FALTUNG_HARDSIGMOID,
};
enum { FALTUNG_ZEROS, FALTUNG_REFLECT, FALTUNG_REPLICATE, FALTUNG_CIRCULAR };
enum { FALTUNG_JOIN_CHANNELS, FALTUNG_JOIN_TIME };
enum { FALTUNG_NO_NORM, FALTUNG_LAYER_NORM, FALTUNG_RMS_NORM, FALTUNG_L2_NORM };
enum {
  FALTUNG_FLIP = 1,
  FALTUNG_ALLOW_TF32 = 2,
  FALTUNG_ALLOW_HALF_ACCUMULATION = 4,
  FALTUNG_DETERMINISTIC = 8,
  FALTUNG_FORBID_TRANSFORMS = 16,
};

/// Every pass computes out = activation(alpha * result + beta * out + bias). Of each array, the
/// first value for each spatial axis counts.
typedef struct faltung_options {
  size_t size;
  int64_t stride[3];
  int64_t dilation[3];
  int64_t padding_rule;
  int64_t padding_before[3];
  int64_t padding_after[3];
  /// For transposed convolution only.
  int64_t output_padding[3];
  int64_t groups;
  double alpha;
  double beta;
  int64_t activation;
  uint64_t flags;
  /// Of FALTUNG_LEAKY_RELU, below zero.
  double slope;
  /// Applied to the image as the pass reads it, before the padding.
  int64_t input_activation;
  double input_slope;
  /// The rest is for blocks. An upsampling, a gamma or a norm's factor of 0 counts as 1.
  int64_t padding_mode;
  int64_t upsample[3];
  int64_t join;
  double gamma;
  int64_t norm;
  double norm_epsilon;
  double norm_factor;
} faltung_options;

#define FALTUNG_OPTIONS_INIT \
  {sizeof(faltung_options),  \
   {1, 1, 1},                \
   {1, 1, 1},                \
   0,                        \
   {0, 0, 0},                \
   {0, 0, 0},                \
   {0, 0, 0},                \
   1,                        \
   1,                        \
   0,                        \
   0,                        \
   0,                        \
   0,                        \
   0,                        \
   0,                        \
   0,                        \
   {0, 0, 0},                \
   0,                        \
   0,                        \
   0,                        \
   0,                        \
   0}

/// Both write x->ndim sizes, and read no data.
faltung_status faltung_forward_shape(const DLTensor* x, const DLTensor* w,
                                     const faltung_options* options, int64_t* y_shape);
faltung_status faltung_transposed_shape(const DLTensor* x, const DLTensor* w,
                                        const faltung_options* options, int64_t* y_shape);

/// `bias` may be null.
faltung_status faltung_forward(faltung_engine* engine, const DLTensor* x, const DLTensor* w,
                               const DLTensor* bias, const DLTensor* y,
                               const faltung_options* options, void* stream);
/// The filter's axes are input channels, output channels per group, space. `bias` may be null.
faltung_status faltung_transposed(faltung_engine* engine, const DLTensor* x, const DLTensor* w,
                                  const DLTensor* bias, const DLTensor* y,
                                  const faltung_options* options, void* stream);
faltung_status faltung_backward_data(faltung_engine* engine, const DLTensor* dy, const DLTensor* w,
                                     const DLTensor* dx, const faltung_options* options,
                                     void* stream);
faltung_status faltung_backward_filter(faltung_engine* engine, const DLTensor* x,
                                       const DLTensor* dy, const DLTensor* dw,
                                       const faltung_options* options, void* stream);
faltung_status faltung_backward_bias(faltung_engine* engine, const DLTensor* dy, const DLTensor* db,
                                     const faltung_options* options, void* stream);
/// Writes those of dx, dw and db that are not null.
faltung_status faltung_backward(faltung_engine* engine, const DLTensor* x, const DLTensor* w,
                                const DLTensor* dy, const DLTensor* dx, const DLTensor* dw,
                                const DLTensor* db, const faltung_options* options, void* stream);

// ---- Blocks. They take each operand at its place in an array, with null for what they have not.

enum {
  FALTUNG_X,
  FALTUNG_W,
  FALTUNG_Y,
  FALTUNG_BIAS,
  FALTUNG_X2,
  FALTUNG_INPUT_SCALE,
  FALTUNG_INPUT_SHIFT,
  FALTUNG_SCALE,
  FALTUNG_ADDEND,
  FALTUNG_NORM_SCALE,
  FALTUNG_NORM_SHIFT,
  FALTUNG_MEAN,
  FALTUNG_VARIANCE,
  FALTUNG_SAVED,
  FALTUNG_SAVED_MEAN,
  FALTUNG_SAVED_SCALE,
  FALTUNG_SAVED_SHIFT,
  FALTUNG_PREACTIVATION,
  FALTUNG_SUM,
  FALTUNG_PRODUCT_SUM,
};

/// Any pass. A gradient goes by its tensor's name. Places past `count` are null.
faltung_status faltung_run_operands(faltung_engine* engine, int64_t pass,
                                    const DLTensor* const* operands, size_t count,
                                    const faltung_options* options, void* stream);

// ---- Plan once, run often.

typedef struct faltung_plan faltung_plan;

/// A gradient goes by its tensor's name: backward-data reads y and w, and writes x. `bias` may be
/// null. No data is read, but runs must be as well aligned as these addresses, and null counts as
/// 16 bytes.
faltung_status faltung_plan_create(faltung_engine* engine, int64_t pass, const DLTensor* x,
                                   const DLTensor* w, const DLTensor* y, const DLTensor* bias,
                                   const faltung_options* options, void* stream,
                                   faltung_plan** created);
/// The same for a block.
faltung_status faltung_plan_create_operands(faltung_engine* engine, int64_t pass,
                                            const DLTensor* const* operands, size_t count,
                                            const faltung_options* options, void* stream,
                                            faltung_plan** created);
/// For inference: the plan with its own copy of the filter at `w`, packed or transformed once. Its
/// runs take null for w. Destroy both plans, in any order.
faltung_status faltung_plan_with_filter(const faltung_plan* plan, const void* w, void* stream,
                                        faltung_plan** created);
/// Null is allowed.
void faltung_plan_destroy(faltung_plan* plan);
/// The name that pins the plan's pick, valid as long as the plan, and its workspace. Either pointer
/// may be null.
faltung_status faltung_plan_describe(const faltung_plan* plan, const char** name,
                                     size_t* workspace_bytes);
/// Takes the addresses of the first elements, with null for inputs that the pass does not read.
/// With a null `workspace` it uses the engine's.
faltung_status faltung_plan_run(const faltung_plan* plan, const void* x, const void* w,
                                const void* dy, const void* bias, void* out, void* workspace,
                                size_t workspace_bytes, void* stream);

/// The same with each operand's address at its place, read or written. So it also takes blocks, and
/// the bias gradient of a backward-filter plan. Places past `count` are null.
faltung_status faltung_plan_run_operands(const faltung_plan* plan, void* const* addresses,
                                         size_t count, void* workspace, size_t workspace_bytes,
                                         void* stream);

#ifdef __cplusplus
}
#endif
#pragma GCC visibility pop
// NOLINTEND(modernize-*,performance-enum-size,readability-identifier-naming)

#endif
