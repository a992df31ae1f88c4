#include "cuda/cudnn/engines.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <map>
#include <mutex>

#include "cuda/cudnn/graph.hpp"
#include "faltung/error.hpp"

namespace faltung::cuda::cudnn {
namespace {

// Bounds that newer versions of cuDNN stay below too.
constexpr std::int64_t most_notes = 64;
constexpr std::int64_t most_knobs = 64;

// A config's parameters are these two, then a type and a value for each knob.
constexpr std::size_t half_accumulation_at = 0;
constexpr std::size_t engine_at = 1;
constexpr std::size_t knobs_at = 2;

std::vector<Descriptor> ask_heuristic(const Descriptor& graph, cudnnBackendHeurMode_t mode) {
  // Mode B is not safe to run on two threads at once.
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  try {
    Descriptor heuristic(CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR);
    heuristic.set_children(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, {graph})
        .set(CUDNN_ATTR_ENGINEHEUR_MODE, CUDNN_TYPE_HEUR_MODE, mode)
        .finalize("rank its engines");
    return heuristic.children(CUDNN_ATTR_ENGINEHEUR_RESULTS, CUDNN_BACKEND_ENGINECFG_DESCRIPTOR,
                              heuristic.count_children(CUDNN_ATTR_ENGINEHEUR_RESULTS));
  } catch (const Error&) {
    // The other modes may still know an engine.
    return {};
  }
}

Config name_engine(const Descriptor& choice, const Descriptor& engine, bool accumulate_in_half) {
  std::map<std::int64_t, std::int64_t> knobs;
  for (const Descriptor& knob : choice.children(CUDNN_ATTR_ENGINECFG_KNOB_CHOICES,
                                                CUDNN_BACKEND_KNOB_CHOICE_DESCRIPTOR, most_knobs)) {
    const auto type = knob.values<cudnnBackendKnobType_t>(CUDNN_ATTR_KNOB_CHOICE_KNOB_TYPE,
                                                          CUDNN_TYPE_KNOB_TYPE, 1);
    knobs[type.at(0)] = knob.integer(CUDNN_ATTR_KNOB_CHOICE_KNOB_VALUE);
  }
  const std::int64_t index = engine.integer(CUDNN_ATTR_ENGINE_GLOBAL_INDEX);
  Config config{fmt::format("eng{}", index), {accumulate_in_half ? 1 : 0, index}};
  for (const auto& [type, value] : knobs) {
    config.name += fmt::format("_k{}={}", type, value);
    config.parameters.insert(config.parameters.end(), {type, value});
  }
  if (accumulate_in_half) config.name += "_half";
  return config;
}

void add_engines(std::vector<Config>& configs, const Problem& problem, bool accumulate_in_half,
                 cudnnHandle_t handle) {
  const Descriptor graph = make_graph(problem, accumulate_in_half, handle);
  for (const auto mode : {CUDNN_HEUR_MODE_A, CUDNN_HEUR_MODE_B, CUDNN_HEUR_MODE_FALLBACK}) {
    for (const Descriptor& choice : ask_heuristic(graph, mode)) {
      const Descriptor engine =
          choice.children(CUDNN_ATTR_ENGINECFG_ENGINE, CUDNN_BACKEND_ENGINE_DESCRIPTOR, 1).at(0);
      const auto notes = engine.values<cudnnBackendNumericalNote_t>(
          CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, CUDNN_TYPE_NUMERICAL_NOTE, most_notes);
      if (!std::ranges::all_of(notes, [&](auto note) { return is_allowed(note, problem); }))
        continue;
      Config config = name_engine(choice, engine, accumulate_in_half);
      if (std::ranges::count(configs, config.name, &Config::name) == 0) {
        configs.push_back(std::move(config));
      }
    }
  }
}

bool may_accumulate_in_half(const Problem& problem) {
  return problem.dtype() == DType::f16 && problem.options().math.allow_half_accumulation;
}

}  // namespace

bool is_allowed(cudnnBackendNumericalNote_t note, const Problem& problem) {
  const MathPolicy& math = problem.options().math;
  switch (note) {
    case CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS:
      return false;
    case CUDNN_NUMERICAL_NOTE_TENSOR_CORE:
      return problem.dtype() != DType::f32 || math.allow_tf32;
    case CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION:
      // Partial sums are kept in the output's type, which loses something only for half types.
      return size_of(problem.dtype()) > 2 || may_accumulate_in_half(problem);
    case CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC:
      return !math.deterministic;
    case CUDNN_NUMERICAL_NOTE_FFT:
    case CUDNN_NUMERICAL_NOTE_WINOGRAD:
    case CUDNN_NUMERICAL_NOTE_WINOGRAD_TILE_4x4:
    case CUDNN_NUMERICAL_NOTE_WINOGRAD_TILE_6x6:
    case CUDNN_NUMERICAL_NOTE_WINOGRAD_TILE_13x13:
      return math.allow_transforms;
    default:
      return true;
  }
}

std::vector<Config> list_engines(const Problem& problem, cudnnHandle_t handle) {
  std::vector<Config> configs;
  add_engines(configs, problem, false, handle);
  if (may_accumulate_in_half(problem)) add_engines(configs, problem, true, handle);
  return configs;
}

Descriptor make_execution_plan(const Problem& problem, const Config& config, cudnnHandle_t handle) {
  const std::vector<std::int64_t>& parameters = config.parameters;
  Descriptor engine(CUDNN_BACKEND_ENGINE_DESCRIPTOR);
  engine
      .set_children(CUDNN_ATTR_ENGINE_OPERATION_GRAPH,
                    {make_graph(problem, parameters.at(half_accumulation_at) != 0, handle)})
      .set(CUDNN_ATTR_ENGINE_GLOBAL_INDEX, CUDNN_TYPE_INT64, parameters.at(engine_at))
      .finalize("use the engine");
  std::vector<Descriptor> knobs;
  for (std::size_t at = knobs_at; at + 1 < parameters.size(); at += 2) {
    knobs.push_back(
        Descriptor(CUDNN_BACKEND_KNOB_CHOICE_DESCRIPTOR)
            .set(CUDNN_ATTR_KNOB_CHOICE_KNOB_TYPE, CUDNN_TYPE_KNOB_TYPE,
                 static_cast<cudnnBackendKnobType_t>(parameters[at]))
            .set(CUDNN_ATTR_KNOB_CHOICE_KNOB_VALUE, CUDNN_TYPE_INT64, parameters[at + 1])
            .finalize("set a knob"));
  }
  Descriptor choice(CUDNN_BACKEND_ENGINECFG_DESCRIPTOR);
  choice.set_children(CUDNN_ATTR_ENGINECFG_ENGINE, {engine});
  if (!knobs.empty()) choice.set_children(CUDNN_ATTR_ENGINECFG_KNOB_CHOICES, knobs);
  return Descriptor(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR)
      .set(CUDNN_ATTR_EXECUTION_PLAN_HANDLE, CUDNN_TYPE_HANDLE, handle)
      .set_children(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, {choice.finalize("use the config")})
      .finalize("plan");
}

}  // namespace faltung::cuda::cudnn
