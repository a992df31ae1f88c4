# The shared library, the command, the headers, and the files for find_package and pkg-config.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

add_library(faltung_shared SHARED $<TARGET_OBJECTS:faltung>)
set(exports ${CMAKE_CURRENT_LIST_DIR}/exports.map)
set_target_properties(faltung_shared PROPERTIES
  OUTPUT_NAME faltung EXPORT_NAME faltung LINKER_LANGUAGE CXX LINK_DEPENDS ${exports}
  # Sources stay compatible, but the C++ structs may grow in any minor release.
  VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
target_link_libraries(faltung_shared PRIVATE faltung_internals)
target_link_options(faltung_shared PRIVATE LINKER:--version-script=${exports} LINKER:--no-undefined)
target_compile_features(faltung_shared INTERFACE cxx_std_20)

install(TARGETS faltung_shared EXPORT faltung INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(TARGETS faltung_cli)
install(DIRECTORY ${PROJECT_SOURCE_DIR}/include/faltung TYPE INCLUDE)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/faltung)
install(EXPORT faltung NAMESPACE faltung:: FILE faltung-config.cmake DESTINATION ${package_folder})
write_basic_package_version_file(faltung-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/faltung-config-version.cmake DESTINATION ${package_folder})

# Relative to the file itself, so that the prefix can be chosen at install time and moved later.
file(RELATIVE_PATH includes_from_pkgconfig
  ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(${CMAKE_CURRENT_LIST_DIR}/faltung.pc.in faltung.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/faltung.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
