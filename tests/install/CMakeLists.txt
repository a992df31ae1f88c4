# A project that knows Faltung only as installed.
cmake_minimum_required(VERSION 3.22)
project(consumer LANGUAGES CXX)

find_package(faltung 0.1 REQUIRED)
add_executable(edges ../../examples/edges.cpp)
target_link_libraries(edges PRIVATE faltung::faltung)
