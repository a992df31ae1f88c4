// Faltung's C++ interface. Start at Engine.
#pragma once

#include "faltung/call.hpp"
#include "faltung/device.hpp"
#include "faltung/engine.hpp"
#include "faltung/error.hpp"
#include "faltung/layers.hpp"
#include "faltung/options.hpp"
#include "faltung/problem.hpp"
#include "faltung/sequence.hpp"
#include "faltung/settings.hpp"
#include "faltung/store.hpp"
#include "faltung/streaming.hpp"
#include "faltung/tensor.hpp"
