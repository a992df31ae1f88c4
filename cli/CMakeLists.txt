add_library(faltung_commands STATIC
  bench.cpp devices.cpp explain.cpp files.cpp jobs.cpp npy.cpp onnx.cpp options.cpp
  progress.cpp report.cpp run.cpp store.cpp terminal.cpp tune.cpp verify.cpp
  page/page.cpp page/roofline.cpp page/roofs.cpp)
faltung_share_headers(faltung_commands)
target_include_directories(faltung_commands PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(faltung_commands
  PUBLIC faltung::faltung CLI11::CLI11 ${FALTUNG_FMT} nlohmann_json::nlohmann_json)

add_executable(faltung_cli main.cpp)
set_target_properties(faltung_cli PROPERTIES OUTPUT_NAME faltung)
target_compile_definitions(faltung_cli PRIVATE FALTUNG_VERSION="${PROJECT_VERSION}")
target_link_libraries(faltung_cli PRIVATE faltung_commands)

# None of the time goes into this code, and its libraries are slow to optimise.
target_compile_options(faltung_commands PRIVATE $<$<CONFIG:Release>:-O1>)
target_compile_options(faltung_cli PRIVATE $<$<CONFIG:Release>:-O1>)
