include(GoogleTest)

file(GLOB support_sources CONFIGURE_DEPENDS support/*.cpp conformance/contract.cpp conformance/harness.cpp)
file(GLOB sources CONFIGURE_DEPENDS unit/*.cpp conformance/*_test.cpp)
if(FALTUNG_HAS_CUDA)
  file(GLOB cuda_sources CONFIGURE_DEPENDS cuda/*.cpp)
  if(NOT FALTUNG_CUDNN_INCLUDE)
    list(FILTER cuda_sources EXCLUDE REGEX "/cudnn_test\\.cpp$")
  endif()
  list(APPEND sources ${cuda_sources})
endif()

add_library(faltung_parsers STATIC fuzz/parsers.cpp)
target_include_directories(faltung_parsers PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(faltung_parsers PUBLIC faltung_commands faltung_internals)
# Only the fuzz preset can link it.
add_executable(faltung_fuzz EXCLUDE_FROM_ALL fuzz/main.cpp)
target_link_libraries(faltung_fuzz PRIVATE faltung_parsers -fsanitize=fuzzer)

# Tests are long to optimise and spend little time in their own code. The reference is the opposite.
add_library(faltung_test_support OBJECT ${support_sources})
faltung_share_headers(faltung_test_support)
target_link_libraries(faltung_test_support PUBLIC faltung_parsers GTest::gmock)
target_compile_options(faltung_test_support PRIVATE -O1)

add_executable(faltung_tests ${sources})
faltung_share_headers(faltung_tests <gmock/gmock.h>)
target_link_libraries(faltung_tests PRIVATE faltung_test_support GTest::gtest_main)
target_compile_definitions(faltung_tests PRIVATE FALTUNG_FIXTURES="${CMAKE_CURRENT_SOURCE_DIR}/fixtures")
target_compile_options(faltung_tests PRIVATE -O0)
# These expect final rankings, which a GPU that other tests keep busy does not give.
set(tuning_on_gpu GpuSelection.*:GpuGraph.*:On/SettingsTest.*/Gpu:On/EngineTest.*/Gpu)
gtest_discover_tests(faltung_tests DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES
  TEST_FILTER -Huge/*:${tuning_on_gpu})
gtest_discover_tests(faltung_tests DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES
  TEST_FILTER ${tuning_on_gpu} PROPERTIES RUN_SERIAL ON)
add_test(NAME Huge CONFIGURATIONS huge
  COMMAND faltung_tests --gtest_also_run_disabled_tests --gtest_filter=Huge/*)
set_tests_properties(Huge PROPERTIES LABELS huge TIMEOUT 14400)

add_executable(faltung_c_tests c/interface_test.c)
set_target_properties(faltung_c_tests PROPERTIES C_STANDARD 99 C_EXTENSIONS OFF)
target_link_libraries(faltung_c_tests PRIVATE faltung::faltung)
add_test(NAME CInterface COMMAND ${CMAKE_COMMAND} -E env FALTUNG_STORE=none $<TARGET_FILE:faltung_c_tests>)

add_test(NAME KernelKeysFollowTheCode COMMAND ${CMAKE_COMMAND}
  -DFOLDER=${CMAKE_CURRENT_BINARY_DIR}/digests -P ${CMAKE_CURRENT_SOURCE_DIR}/cmake/digests.cmake)

# A sanitizer's library does not link into a plain program.
if(FALTUNG_INSTALL AND NOT CMAKE_CXX_FLAGS MATCHES "-fsanitize")
  add_test(NAME Install COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/install/check ${PROJECT_BINARY_DIR})
endif()

# A Python that comes first on the PATH may not be the one that has the system's packages.
foreach(python python3 /usr/bin/python3)
  execute_process(COMMAND ${python} -c "import numpy, pytest" RESULT_VARIABLE missing ERROR_QUIET)
  if(missing EQUAL 0)
    add_test(NAME CommandLine COMMAND ${CMAKE_COMMAND} -E env
      FALTUNG_COMMAND=$<TARGET_FILE:faltung_cli> ${python} -m pytest -q -rs ${CMAKE_CURRENT_SOURCE_DIR}/cli)
    return()
  endif()
endforeach()
message(WARNING "The command line's tests are left out: they need python3-numpy and python3-pytest")
