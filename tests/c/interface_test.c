// The C interface, from C. The numbers are small enough to work out by hand.
#include <faltung/faltung.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static int failures = 0;

static void expect(int holds, const char* what, int line) {
  if (holds) return;
  ++failures;
  fprintf(stderr, "line %d: %s (last error: %s)\n", line, what, faltung_last_error());
}

#define EXPECT(condition) expect((condition), #condition, __LINE__)
#define EXPECT_OK(call) EXPECT((call) == FALTUNG_OK)
#define EXPECT_REFUSAL(call, words) \
  EXPECT((call) == FALTUNG_INVALID_ARGUMENT && strstr(faltung_last_error(), (words)) != NULL)
#define EXPECT_VALUES(data, ...) \
  EXPECT(are_equal((data), (float[]){__VA_ARGS__}, sizeof((float[]){__VA_ARGS__}) / sizeof(float)))
#define TENSOR(data, ...) tensor((data), (int64_t[]){__VA_ARGS__}, sizeof((int64_t[]){__VA_ARGS__}))

static int are_equal(const float* actual, const float* expected, size_t count) {
  for (size_t at = 0; at < count; ++at) {
    if (actual[at] != expected[at]) return 0;
  }
  return 1;
}

static DLTensor tensor(float* data, int64_t* shape, size_t shape_bytes) {
  const int rank = (int)(shape_bytes / sizeof(int64_t));
  const DLTensor made = {data, {kDLCPU, 0}, rank, {kDLFloat, 32, 1}, shape, NULL, 0};
  return made;
}

static float signal[] = {1, 2, 3, 4};
static float taps[] = {1, 10};
static float offset[] = {100};

static void test_passes(faltung_engine* engine) {
  float out[8];
  float filter_out[2];
  float bias_out[1];
  const DLTensor x = TENSOR(signal, 1, 1, 4);
  const DLTensor w = TENSOR(taps, 1, 1, 2);
  const DLTensor bias = TENSOR(offset, 1);
  const DLTensor dy = TENSOR(signal, 1, 1, 3);
  const DLTensor y = TENSOR(out, 1, 1, 3);
  const DLTensor dx = TENSOR(out, 1, 1, 4);
  const DLTensor dw = TENSOR(filter_out, 1, 1, 2);
  const DLTensor db = TENSOR(bias_out, 1);
  EXPECT_OK(faltung_forward(engine, &x, &w, &bias, &y, NULL, NULL));
  EXPECT_VALUES(out, 121, 132, 143);
  EXPECT_OK(faltung_backward_data(engine, &dy, &w, &dx, NULL, NULL));
  EXPECT_VALUES(out, 1, 12, 23, 30);
  EXPECT_OK(faltung_backward_filter(engine, &x, &dy, &dw, NULL, NULL));
  EXPECT_VALUES(filter_out, 14, 20);
  EXPECT_OK(faltung_backward_bias(engine, &dy, &db, NULL, NULL));
  EXPECT_VALUES(bias_out, 6);

  faltung_options options = FALTUNG_OPTIONS_INIT;
  options.beta = 1;
  EXPECT_OK(faltung_backward(engine, &x, &w, &dy, NULL, &dw, &db, &options, NULL));
  EXPECT_VALUES(filter_out, 28, 40);
  EXPECT_VALUES(bias_out, 12);

  int64_t shape[3] = {0};
  options.beta = 0;
  options.stride[0] = 2;
  options.output_padding[0] = 1;
  EXPECT_OK(faltung_transposed_shape(&dy, &w, &options, shape));
  EXPECT(shape[2] == 7);
  const DLTensor spread = tensor(out, shape, sizeof(shape));
  EXPECT_OK(faltung_transposed(engine, &dy, &w, &bias, &spread, &options, NULL));
  EXPECT_VALUES(out, 101, 110, 102, 120, 103, 130, 100);
  EXPECT_REFUSAL(faltung_forward_shape(&x, &w, &options, shape), "output_padding is 1");
}

static void test_blocks(faltung_engine* engine) {
  float out[4];
  float mean[1];
  float variance[1];
  const DLTensor x = TENSOR(signal, 1, 1, 1);
  const DLTensor x2 = TENSOR(signal + 2, 1, 1, 1);
  const DLTensor w = TENSOR(taps, 1, 1, 2);
  const DLTensor y = TENSOR(out, 1, 1, 4);
  const DLTensor addend = TENSOR(signal, 1, 1, 4);
  const DLTensor statistics[] = {TENSOR(mean, 1), TENSOR(variance, 1)};
  const DLTensor* operands[] = {&x,
                                &w,
                                &y,
                                [FALTUNG_X2] = &x2,
                                [FALTUNG_ADDEND] = &addend,
                                [FALTUNG_MEAN] = &statistics[0],
                                &statistics[1]};
  const size_t count = FALTUNG_VARIANCE + 1;
  faltung_options options = FALTUNG_OPTIONS_INIT;
  options.join = FALTUNG_JOIN_TIME;
  options.upsample[0] = 2;
  options.padding_mode = FALTUNG_CIRCULAR;
  options.padding_before[0] = 1;
  /* The padded image is 3, 1, 1, 3, 3. */
  EXPECT_OK(faltung_run_operands(engine, FALTUNG_FORWARD, operands, count, &options, NULL));
  EXPECT_VALUES(out, 14, 13, 34, 37);
  EXPECT_VALUES(mean, 24.5F);
  EXPECT_VALUES(variance, 122.25F);

  faltung_plan* plan = NULL;
  void* addresses[] = {signal,
                       taps,
                       out,
                       [FALTUNG_X2] = signal + 2,
                       [FALTUNG_ADDEND] = signal,
                       [FALTUNG_MEAN] = mean,
                       variance};
  options.gamma = -1;
  EXPECT_OK(faltung_plan_create_operands(engine, FALTUNG_FORWARD, operands, count, &options, NULL,
                                         &plan));
  EXPECT_OK(faltung_plan_run_operands(plan, addresses, count, NULL, 0, NULL));
  EXPECT_VALUES(out, 12, 9, 28, 29);
  EXPECT_REFUSAL(faltung_plan_run(plan, signal, taps, NULL, NULL, out, NULL, 0, NULL),
                 "x2 is null");
  faltung_plan_destroy(plan);
  EXPECT_REFUSAL(faltung_run_operands(engine, FALTUNG_FORWARD, operands, count - 1, &options, NULL),
                 "expected both");
}

static void test_options_and_views(faltung_engine* engine) {
  float out[4];
  int64_t backwards[] = {0, 0, -1};
  DLTensor x = TENSOR(signal, 1, 1, 4);
  x.strides = backwards;
  x.byte_offset = 3 * sizeof(float);
  const DLTensor w = TENSOR(taps, 1, 1, 2);
  const DLTensor y = TENSOR(out, 1, 1, 4);
  faltung_options options = FALTUNG_OPTIONS_INIT;
  options.padding_rule = FALTUNG_PADDING_CAUSAL;
  options.flags = FALTUNG_FLIP;
  options.alpha = 2;
  EXPECT_OK(faltung_forward(engine, &x, &w, NULL, &y, &options, NULL));
  EXPECT_VALUES(out, 8, 86, 64, 42);
  options.padding_rule = FALTUNG_PADDING_GIVEN;
  options.padding_after[0] = 1;
  EXPECT_OK(faltung_forward(engine, &x, &w, NULL, &y, &options, NULL));
  EXPECT_VALUES(out, 86, 64, 42, 20);
  options.alpha = -1;
  options.activation = FALTUNG_RELU;
  EXPECT_OK(faltung_forward(engine, &x, &w, NULL, &y, &options, NULL));
  EXPECT_VALUES(out, 0, 0, 0, 0);
  options.activation = FALTUNG_LEAKY_RELU;
  options.slope = 0.5;
  EXPECT_OK(faltung_forward(engine, &x, &w, NULL, &y, &options, NULL));
  EXPECT_VALUES(out, -21.5F, -16, -10.5F, -5);

  float mixed[4] = {-4, 2, -8, 1};
  const DLTensor image = TENSOR(mixed, 1, 1, 4);
  options.alpha = 1;
  options.activation = FALTUNG_NO_ACTIVATION;
  options.input_activation = FALTUNG_LEAKY_RELU;
  options.input_slope = 0.25;
  EXPECT_OK(faltung_forward(engine, &image, &w, NULL, &y, &options, NULL));
  EXPECT_VALUES(out, -8, 18, -19, 10);
}

static void test_bad_input(faltung_engine* engine) {
  float out[3] = {7, 7, 7};
  DLTensor x = TENSOR(signal, 1, 1, 4);
  const DLTensor w = TENSOR(taps, 1, 1, 2);
  const DLTensor y = TENSOR(out, 1, 1, 3);
  const DLTensor short_y = TENSOR(out, 1, 1, 2);
  faltung_options options = FALTUNG_OPTIONS_INIT;
  EXPECT_REFUSAL(faltung_forward(NULL, &x, &w, NULL, &y, NULL, NULL), "engine is null");
  EXPECT_REFUSAL(faltung_forward(engine, &x, NULL, NULL, &y, NULL, NULL), "w is null");
  EXPECT_REFUSAL(faltung_forward(engine, &x, &w, NULL, &short_y, NULL, NULL), "expected 1x1x3");
  options.activation = 257;
  EXPECT_REFUSAL(faltung_forward(engine, &x, &w, NULL, &y, &options, NULL), "activation is 257");
  options.flags = 32;
  EXPECT_REFUSAL(faltung_forward(engine, &x, &w, NULL, &y, &options, NULL), "flags is 0x20");
  x.device.device_type = kDLOpenCL;
  EXPECT_REFUSAL(faltung_forward(engine, &x, &w, NULL, &y, NULL, NULL), "device type 4");
  x.dtype.code = kDLInt;
  EXPECT_REFUSAL(faltung_forward(engine, &x, &w, NULL, &y, NULL, NULL), "x has type code 0");
  x.ndim = 6;
  EXPECT_REFUSAL(faltung_forward(engine, &x, &w, NULL, &y, NULL, NULL), "x has 6 axes");
  EXPECT_VALUES(out, 7, 7, 7);

  faltung_settings settings = FALTUNG_SETTINGS_INIT;
  settings.workspace_limit = "plenty";
  faltung_engine* other = engine;
  EXPECT_REFUSAL(faltung_engine_create(&settings, &other), "plenty");
  EXPECT(other == NULL);
}

static void test_structs_of_other_releases(void) {
  struct {
    faltung_options options;
    int64_t later_field;
  } later = {FALTUNG_OPTIONS_INIT, 0};
  later.options.size = sizeof(later);
  later.options.dilation[0] = 2;
  const DLTensor x = TENSOR(NULL, 1, 1, 4);
  const DLTensor w = TENSOR(NULL, 1, 1, 2);
  int64_t shape[3] = {0};
  EXPECT_OK(faltung_forward_shape(&x, &w, &later.options, shape));
  EXPECT(shape[2] == 2);
  later.later_field = 1;
  EXPECT_REFUSAL(faltung_forward_shape(&x, &w, &later.options, shape), "past byte");
  later.options.size = 0;
  EXPECT_REFUSAL(faltung_forward_shape(&x, &w, &later.options, shape), "INIT macro");
}

typedef struct Ledger {
  int lines;
  int allocations;
  int releases;
} Ledger;

static void count_line(void* ledger, const char* line) {
  ((Ledger*)ledger)->lines += strstr(line, "picked") != NULL;
}

// C99 has no aligned allocation, so the block's own address is kept in front of the aligned one.
static void* allocate(void* ledger, size_t bytes, DLDevice device, void* stream) {
  EXPECT(device.device_type == kDLCPU && stream == NULL);
  ++((Ledger*)ledger)->allocations;
  char* block = malloc(bytes + 256);
  char* aligned = block + 256 - (uintptr_t)block % 256;
  ((char**)aligned)[-1] = block;
  return aligned;
}

static void release(void* ledger, void* memory, DLDevice device) {
  EXPECT(device.device_type == kDLCPU);
  ++((Ledger*)ledger)->releases;
  free(((char**)memory)[-1]);
}

// The whole budget comes from here, since the reserve is larger than any memory.
static size_t cached_bytes(void* ledger, DLDevice device) {
  (void)ledger;
  return device.device_type == kDLCPU ? (size_t)1 << 30U : 0;
}

static void test_plans_pins_and_callbacks(void) {
  Ledger ledger = {0, 0, 0};
  const faltung_settings settings = {sizeof(settings), "none",   "1%-1000T", 0,           &ledger,
                                     count_line,       allocate, release,    cached_bytes};
  faltung_selection selection = FALTUNG_SELECTION_INIT;
  selection.pins[FALTUNG_FORWARD] = "implicit_gemm";
  faltung_engine* engine = NULL;
  faltung_engine* pinned = NULL;
  EXPECT_OK(faltung_engine_create(&settings, &engine));
  EXPECT_OK(faltung_engine_with(engine, &selection, &pinned));

  float out[3];
  const DLTensor x = TENSOR(signal, 1, 1, 4);
  const DLTensor w = TENSOR(taps, 1, 1, 2);
  const DLTensor y = TENSOR(out, 1, 1, 3);
  faltung_plan* plan = NULL;
  EXPECT_REFUSAL(faltung_plan_create(pinned, 4, &x, &w, &y, NULL, NULL, NULL, &plan), "pass is 4");
  EXPECT_OK(faltung_plan_create(pinned, FALTUNG_FORWARD, &x, &w, &y, NULL, NULL, NULL, &plan));
  faltung_statistics totals = FALTUNG_STATISTICS_INIT;
  EXPECT_OK(faltung_engine_reset(engine));
  EXPECT_OK(faltung_engine_statistics(engine, &totals));
  EXPECT(totals.tunings == 1 && totals.workspace_bytes == 0 && totals.peak_workspace_bytes > 0);
  faltung_engine_destroy(engine);
  faltung_engine_destroy(pinned);

  const char* name = "";
  size_t bytes = 0;
  EXPECT_OK(faltung_plan_describe(plan, &name, &bytes));
  EXPECT(strstr(name, "implicit_gemm:") == name);
  EXPECT_OK(faltung_plan_run(plan, signal, taps, NULL, NULL, out, NULL, 0, NULL));
  EXPECT_VALUES(out, 21, 32, 43);
  out[0] = 0;
  void* scratch = allocate(&ledger, bytes, x.device, NULL);
  EXPECT_REFUSAL(faltung_plan_run(plan, signal, taps, NULL, NULL, out, scratch, 1, NULL),
                 "1 bytes");
  EXPECT_OK(faltung_plan_run(plan, signal, taps, NULL, NULL, out, scratch, bytes, NULL));
  EXPECT_VALUES(out, 21, 32, 43);
  release(&ledger, scratch, x.device);

  taps[0] = 2;
  faltung_plan* bound = NULL;
  EXPECT_REFUSAL(faltung_plan_with_filter(plan, NULL, NULL, &bound), "w is");
  EXPECT_OK(faltung_plan_with_filter(plan, taps, NULL, &bound));
  faltung_plan_destroy(plan);
  taps[0] = 1;
  EXPECT_OK(faltung_plan_run(bound, signal, NULL, NULL, NULL, out, NULL, 0, NULL));
  EXPECT_VALUES(out, 22, 34, 46);
  faltung_plan_destroy(bound);
  EXPECT(ledger.lines == 2 && ledger.allocations > 1 && ledger.releases == ledger.allocations);
}

static void test_side_output(faltung_engine* engine) {
  float gradient[] = {1, 0, 2};
  float dw[2];
  float db[1];
  const DLTensor x = TENSOR(signal, 1, 1, 4);
  const DLTensor w = TENSOR(dw, 1, 1, 2);
  const DLTensor y = TENSOR(gradient, 1, 1, 3);
  const DLTensor bias = TENSOR(db, 1);
  faltung_plan* plan = NULL;
  EXPECT_OK(
      faltung_plan_create(engine, FALTUNG_BACKWARD_FILTER, &x, &w, &y, &bias, NULL, NULL, &plan));
  void* const addresses[] = {
      [FALTUNG_X] = signal, [FALTUNG_W] = dw, [FALTUNG_Y] = gradient, [FALTUNG_BIAS] = db};
  EXPECT_REFUSAL(faltung_plan_run_operands(plan, addresses, 3, NULL, 0, NULL), "db is null");
  EXPECT_OK(faltung_plan_run_operands(plan, addresses, 4, NULL, 0, NULL));
  EXPECT_VALUES(dw, 7, 10);
  EXPECT_VALUES(db, 3);
  faltung_plan_destroy(plan);
}

static void test_waiting(faltung_engine* engine) {
  faltung_statistics before = FALTUNG_STATISTICS_INIT;
  faltung_statistics after = FALTUNG_STATISTICS_INIT;
  EXPECT_OK(faltung_engine_statistics(engine, &before));
  EXPECT_OK(faltung_engine_wait(engine));
  EXPECT_OK(faltung_engine_statistics(engine, &after));
  EXPECT(after.tunings > before.tunings);
}

int main(void) {
  faltung_engine* engine = NULL;
  EXPECT_OK(faltung_engine_create(NULL, &engine));
  test_passes(engine);
  test_blocks(engine);
  test_options_and_views(engine);
  test_bad_input(engine);
  test_waiting(engine);
  test_side_output(engine);
  faltung_engine_destroy(engine);
  test_structs_of_other_releases();
  test_plans_pins_and_callbacks();
  return failures == 0 ? 0 : 1;
}
