# Writes OUTPUT, a C++ file that holds each line of RANKINGS, an exported store under ROOT.
cmake_policy(VERSION 3.22)
file(READ ${ROOT}/${RANKINGS} text)
string(STRIP "${text}" text)
string(REPLACE "\n" ")line\",\n    R\"line(" lines "${text}")
file(WRITE ${OUTPUT} "#include \"cuda/runtime/description.hpp\"

std::span<const char* const> faltung::cuda::hopper_rankings() {
  static constexpr const char* lines[] = {
    R\"line(${lines})line\"};
  return lines;
}
")
