# Writes OUTPUT, a C++ file that holds the text of HEADERS (paths under ROOT) for NVRTC.
set(entries "")
foreach(header IN LISTS HEADERS)
  file(READ ${ROOT}/${header} text)
  string(APPEND entries "    {\"${header}\", R\"embedded(${text})embedded\"},\n")
endforeach()
file(WRITE ${OUTPUT} "#include \"cuda/nvrtc.hpp\"

std::span<const faltung::cuda::EmbeddedHeader> faltung::cuda::embedded_headers() {
  static constexpr EmbeddedHeader headers[] = {
${entries}  };
  return headers;
}
")
