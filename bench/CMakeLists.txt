# What they time is the library.
add_compile_options($<$<CONFIG:Release>:-O0>)

add_executable(faltung_bench_selection selection.cpp)
target_link_libraries(faltung_bench_selection PRIVATE faltung_commands)

add_executable(faltung_bench_scaling scaling.cpp)
target_link_libraries(faltung_bench_scaling PRIVATE faltung_commands faltung_internals)

add_executable(faltung_bench_data data.cpp)
target_link_libraries(faltung_bench_data PRIVATE faltung_commands faltung_internals)

add_executable(faltung_bench_floors floors.cpp)
target_link_libraries(faltung_bench_floors PRIVATE faltung_commands faltung_internals)

add_executable(faltung_bench_streaming streaming.cpp)
target_link_libraries(faltung_bench_streaming PRIVATE faltung::faltung faltung_internals)

# It counts allocations by replacing malloc, as a sanitizer does.
if(NOT CMAKE_CXX_FLAGS MATCHES "-fsanitize")
  add_executable(faltung_bench_calls calls.cpp)
  target_link_libraries(faltung_bench_calls PRIVATE faltung::faltung faltung_internals)
  target_compile_options(faltung_bench_calls PRIVATE $<$<CONFIG:Release>:-O1>)
  add_test(NAME ACachedCallAllocatesNothing COMMAND faltung_bench_calls)
endif()
