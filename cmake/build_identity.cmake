# Writes OUTPUT, a C++ file that names this build by VERSION and a digest of SOURCES. Stored timings
# and checks hold for the code that they were made with, whether or not the version has changed.
set(digests "")
foreach(source IN LISTS SOURCES)
  file(SHA256 ${source} digest)
  string(APPEND digests ${digest})
endforeach()
string(SHA256 digest "${digests}")
string(SUBSTRING ${digest} 0 12 digest)
file(WRITE ${OUTPUT} "#include \"runtime/digest.hpp\"

std::string_view faltung::build_identity() { return \"${VERSION}+${digest}\"; }
")
