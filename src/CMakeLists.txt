# Sources are found by folder, so that a new kernel is its own files and one registry row.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS
  problem/*.cpp runtime/*.cpp algorithm/*.cpp store/*.cpp planner/*.cpp cpu/*.cpp engine/*.cpp)
add_library(faltung STATIC ${sources})
add_library(faltung::faltung ALIAS faltung)
target_compile_features(faltung PUBLIC cxx_std_20)
target_include_directories(faltung PUBLIC ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(faltung PUBLIC dlpack::dlpack)

# What the library's own sources, and tests of its insides, compile against.
add_library(faltung_internals INTERFACE)
target_include_directories(faltung_internals INTERFACE ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(faltung_internals INTERFACE
  hwy::hwy ${FALTUNG_FMT} OpenMP::OpenMP_CXX Threads::Threads ${CMAKE_DL_LIBS})
# Register tiles are arrays of vectors, which vectors of unknown length cannot form.
target_compile_definitions(faltung_internals INTERFACE
  "HWY_DISABLED_TARGETS=(HWY_SVE|HWY_SVE2|HWY_SVE_256|HWY_SVE2_128|HWY_RVV|HWY_SSSE3)")
target_link_libraries(faltung PRIVATE faltung_internals nlohmann_json::nlohmann_json)

file(GLOB_RECURSE algorithm_sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}
  algorithm/*.?pp cpu/*.?pp cuda/*.?pp cuda/*.cuh problem/geometry.?pp)
# Runs cmake/SCRIPT.cmake, with the definition that follows, to write one more source of the library.
# Further arguments are more files that it reads.
function(faltung_generate script definition)
  set(output ${CMAKE_CURRENT_BINARY_DIR}/${script}.cpp)
  set(scripts ${PROJECT_SOURCE_DIR}/cmake)
  add_custom_command(OUTPUT ${output}
    COMMAND ${CMAKE_COMMAND} -DROOT=${CMAKE_CURRENT_SOURCE_DIR} -DOUTPUT=${output} "${definition}"
            -P ${scripts}/${script}.cmake
    DEPENDS ${algorithm_sources} ${scripts}/${script}.cmake ${scripts}/source_text.cmake
            ${PROJECT_SOURCE_DIR}/include/faltung/activation.hpp
            ${PROJECT_SOURCE_DIR}/include/faltung/block.hpp ${ARGN}
    VERBATIM)
  target_sources(faltung PRIVATE ${output})
endfunction()
faltung_generate(digest_sources "-DSOURCES=${algorithm_sources}")

if(NOT FALTUNG_HAS_CUDA)
  target_sources(faltung PRIVATE cuda/absent.cpp)
  faltung_share_headers(faltung)
  return()
endif()

file(GLOB_RECURSE cuda_sources CONFIGURE_DEPENDS cuda/*.cpp)
list(FILTER cuda_sources EXCLUDE REGEX "/absent\\.cpp$")
target_include_directories(faltung_internals SYSTEM INTERFACE ${FALTUNG_CUDA_INCLUDE})
if(FALTUNG_CUDNN_INCLUDE)
  target_include_directories(faltung_internals SYSTEM INTERFACE ${FALTUNG_CUDNN_INCLUDE})
else()
  list(FILTER cuda_sources EXCLUDE REGEX "/vendor/cudnn/[^/]+$")
  list(APPEND cuda_sources cuda/vendor/cudnn/absent.cpp)
endif()
target_sources(faltung PRIVATE ${cuda_sources})

set(device_headers ${algorithm_sources})
list(FILTER device_headers INCLUDE REGEX "\\.cuh$")
faltung_generate(embed_headers "-DHEADERS=${device_headers}")
faltung_generate(embed_rankings -DRANKINGS=cuda/runtime/hopper.jsonl cuda/runtime/hopper.jsonl)
faltung_share_headers(faltung)
