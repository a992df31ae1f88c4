# Writes OUTPUT, a C++ file that holds the text of HEADERS (paths under ROOT) and of all that they
# include, for NVRTC. Each comes with a digest of its own code and of the code that it includes.
cmake_policy(VERSION 3.22)
include(${CMAKE_CURRENT_LIST_DIR}/source_text.cmake)

function(find_header header result)
  if(header MATCHES "^faltung/")
    set(${result} ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/../include/${header} PARENT_SCOPE)
  else()
    set(${result} ${ROOT}/${header} PARENT_SCOPE)
  endif()
endfunction()

function(with_includes headers result)
  set(all "")
  while(headers)
    list(POP_FRONT headers header)
    if(NOT header IN_LIST all)
      list(APPEND all ${header})
      find_header(${header} path)
      file(STRINGS ${path} included REGEX "^#include \"")
      list(TRANSFORM included REPLACE "^#include \"([^\"]+)\".*" "\\1")
      list(APPEND headers ${included})
    endif()
  endwhile()
  set(${result} ${all} PARENT_SCOPE)
endfunction()

with_includes("${HEADERS}" embedded)
foreach(header IN LISTS embedded)
  find_header(${header} path)
  read_code(${path} code)
  string(SHA1 digest_of_${header} "${code}")
endforeach()

set(entries "")
foreach(header IN LISTS embedded)
  with_includes(${header} parts)
  set(digests "")
  foreach(part IN LISTS parts)
    string(APPEND digests ${digest_of_${part}})
  endforeach()
  string(SHA1 digest ${digests})
  string(SUBSTRING ${digest} 0 16 digest)
  find_header(${header} path)
  file(READ ${path} text)
  string(APPEND entries "    {\"${header}\", \"${digest}\", R\"embedded(${text})embedded\"},\n")
endforeach()
file(WRITE ${OUTPUT} "#include \"cuda/runtime/nvrtc.hpp\"

std::span<const faltung::cuda::EmbeddedHeader> faltung::cuda::embedded_headers() {
  static constexpr EmbeddedHeader headers[] = {
${entries}  };
  return headers;
}
")
