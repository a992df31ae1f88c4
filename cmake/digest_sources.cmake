# Writes OUTPUT, a C++ file that holds a digest of the code in each of SOURCES (paths under ROOT).
include(${CMAKE_CURRENT_LIST_DIR}/source_text.cmake)

set(entries "")
foreach(source IN LISTS SOURCES)
  read_code(${ROOT}/${source} code)
  string(SHA1 digest "${code}")
  string(APPEND entries "    {\"${source}\", \"${digest}\"},\n")
endforeach()
file(WRITE ${OUTPUT} "#include \"runtime/source_version.hpp\"

std::span<const faltung::SourceDigest> faltung::source_digests() {
  static constexpr SourceDigest digests[] = {
${entries}  };
  return digests;
}
")
