# Most of a build's time goes into reading the same headers for each file, so the sources of each folder
# are joined. With FALTUNG_UNITY=OFF each source is a translation unit, and the largest headers of other
# libraries are precompiled. COARSE is for checks: it also takes in subfolders and the Highway kernels,
# for the baseline SIMD target alone.
set(FALTUNG_UNITY ON CACHE STRING "Join sources into larger translation units: ON, OFF or COARSE")
if(FALTUNG_UNITY STREQUAL COARSE)
  add_compile_definitions(HWY_COMPILE_ONLY_STATIC)
endif()

# Further arguments are more headers to precompile.
function(faltung_share_headers target)
  if(NOT FALTUNG_UNITY)
    target_precompile_headers(${target} PRIVATE <algorithm> <chrono> <cmath> <condition_variable>
      <filesystem> <functional> <map> <memory> <mutex> <optional> <set> <string> <thread> <variant>
      <vector> <fmt/format.h> ${ARGN})
    return()
  endif()
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  get_target_property(sources ${target} SOURCES)
  foreach(source IN LISTS sources)
    get_source_file_property(is_generated ${source} GENERATED)
    cmake_path(ABSOLUTE_PATH source)
    cmake_path(GET source PARENT_PATH folder)
    cmake_path(RELATIVE_PATH folder BASE_DIRECTORY ${PROJECT_SOURCE_DIR})
    string(REGEX REPLACE "(cuda/algorithms|planner)/.*" "\\1" folder ${folder})
    if(FALTUNG_UNITY STREQUAL COARSE)
      string(REGEX MATCH "^(src/|tests/)?[^/]+" folder ${folder})
    endif()
    # A Highway kernel includes itself once for each SIMD target.
    if(is_generated OR folder STREQUAL src/cpu/kernels)
      continue()
    endif()
    cmake_path(GET folder FILENAME group)
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${group})
  endforeach()
endfunction()
