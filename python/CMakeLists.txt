find_package(Python 3.10 COMPONENTS Interpreter Development.Module)
if(NOT Python_FOUND)
  message(FATAL_ERROR "Python 3.10 or later with its headers is not installed (python3-dev on Debian and Ubuntu)")
endif()
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
find_package(nanobind CONFIG QUIET)
if(NOT nanobind_FOUND)
  message(FATAL_ERROR "nanobind is not installed for ${Python_EXECUTABLE} (pip install nanobind)")
endif()

file(GLOB_RECURSE sources CONFIGURE_DEPENDS native/*.cpp)
nanobind_add_module(faltung_python NB_SUPPRESS_WARNINGS NOMINSIZE ${sources})
faltung_share_headers(faltung_python <nanobind/nanobind.h>)
target_link_libraries(faltung_python PRIVATE faltung::faltung ${FALTUNG_FMT})
target_compile_definitions(faltung_python PRIVATE FALTUNG_VERSION="${PROJECT_VERSION}")
set_target_properties(faltung_python PROPERTIES OUTPUT_NAME _native)
target_link_options(faltung_python PRIVATE LINKER:--exclude-libs,ALL)

# The libraries that travel in the wheel.
set_target_properties(faltung_python faltung_cli PROPERTIES INSTALL_RPATH "$ORIGIN/libs")
install(TARGETS faltung_python faltung_cli DESTINATION faltung COMPONENT python)

# A shared library from the system goes into the wheel under its soname, with its licence.
function(faltung_bundle target debian_package)
  get_target_property(type ${target} TYPE)
  if(NOT type STREQUAL "SHARED_LIBRARY")
    return()
  endif()
  install(CODE "
    file(REAL_PATH \"$<TARGET_FILE:${target}>\" library)
    file(INSTALL \"\${library}\" DESTINATION \"\${CMAKE_INSTALL_PREFIX}/faltung/libs\"
      RENAME \"$<TARGET_SONAME_FILE_NAME:${target}>\")" COMPONENT python)
  install(FILES /usr/share/doc/${debian_package}/copyright OPTIONAL
    DESTINATION faltung/libs RENAME ${debian_package}.copyright COMPONENT python)
endfunction()

if(NOT FALTUNG_PORTABLE)
  faltung_bundle(hwy::hwy libhwy-dev)
  faltung_bundle(fmt::fmt libfmt-dev)
  return()
endif()

if(NOT FALTUNG_HAS_CUDA OR NOT FALTUNG_CUDNN_INCLUDE)
  message(FATAL_ERROR "A portable wheel needs the headers of CUDA 12 or later and cuDNN 9 (set CUDA_HOME)")
endif()
# auditwheel adds the other libraries under new names. OpenMP keeps its own, to be shared with PyTorch.
file(REAL_PATH ${OpenMP_gomp_LIBRARY} openmp)
install(FILES ${openmp} DESTINATION faltung/libs RENAME libgomp.so.1 COMPONENT python)
install(DIRECTORY ${FALTUNG_LICENSES} DESTINATION faltung/libs COMPONENT python)
