add_executable(example_edges edges.cpp)
target_link_libraries(example_edges PRIVATE faltung::faltung)
add_test(NAME Example.Edges COMMAND example_edges)
set_tests_properties(Example.Edges PROPERTIES PASS_REGULAR_EXPRESSION "^0 0 9 9 0 -9 \n0 0 9 9 0 -9 \n")
