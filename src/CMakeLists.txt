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

file(GLOB_RECURSE timed_sources CONFIGURE_DEPENDS algorithm/* cpu/* cuda/* problem/geometry.*)
set(identity ${CMAKE_CURRENT_BINARY_DIR}/build_identity.cpp)
add_custom_command(OUTPUT ${identity}
  COMMAND ${CMAKE_COMMAND} -DVERSION=${PROJECT_VERSION} "-DSOURCES=${timed_sources}"
          -DOUTPUT=${identity} -P ${PROJECT_SOURCE_DIR}/cmake/build_identity.cmake
  DEPENDS ${timed_sources} ${PROJECT_SOURCE_DIR}/cmake/build_identity.cmake
  VERBATIM)
target_sources(faltung PRIVATE ${identity})

if(NOT FALTUNG_HAS_CUDA)
  target_sources(faltung PRIVATE cuda/absent.cpp)
  faltung_share_headers(faltung)
  return()
endif()

file(GLOB cuda_sources CONFIGURE_DEPENDS cuda/*.cpp cuda/algorithms/*.cpp)
file(GLOB cudnn_sources CONFIGURE_DEPENDS cuda/cudnn/*.cpp)
list(FILTER cuda_sources EXCLUDE REGEX "/absent\\.cpp$")
target_include_directories(faltung_internals SYSTEM INTERFACE ${FALTUNG_CUDA_INCLUDE})
if(FALTUNG_CUDNN_INCLUDE)
  list(FILTER cudnn_sources EXCLUDE REGEX "/absent\\.cpp$")
  target_include_directories(faltung_internals SYSTEM INTERFACE ${FALTUNG_CUDNN_INCLUDE})
else()
  set(cudnn_sources cuda/cudnn/absent.cpp)
endif()

file(GLOB device_headers CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}
  cuda/kernels/*.cuh cuda/kernels/*.hpp)
list(APPEND device_headers problem/geometry.hpp algorithm/direct_sums.hpp)
set(embedded ${CMAKE_CURRENT_BINARY_DIR}/embedded_headers.cpp)
add_custom_command(OUTPUT ${embedded}
  COMMAND ${CMAKE_COMMAND} -DROOT=${CMAKE_CURRENT_SOURCE_DIR} "-DHEADERS=${device_headers}"
          -DOUTPUT=${embedded} -P ${PROJECT_SOURCE_DIR}/cmake/embed_headers.cmake
  DEPENDS ${device_headers} ${PROJECT_SOURCE_DIR}/cmake/embed_headers.cmake
  VERBATIM)
target_sources(faltung PRIVATE ${cuda_sources} ${cudnn_sources} ${embedded})
faltung_share_headers(faltung)
