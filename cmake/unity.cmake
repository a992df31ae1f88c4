# Under FALTUNG_UNITY, joins the sources of each folder into one translation unit. Most of the time
# of clang-tidy, and of an unoptimised build, goes into reading the same headers for each file.
function(faltung_join_by_folder target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD "${FALTUNG_UNITY}" UNITY_BUILD_MODE GROUP)
  get_target_property(sources ${target} SOURCES)
  foreach(source IN LISTS sources)
    get_source_file_property(is_generated ${source} GENERATED)
    # A Highway kernel includes itself once for each SIMD target.
    if(is_generated OR source MATCHES "/cpu/kernels/")
      continue()
    endif()
    cmake_path(ABSOLUTE_PATH source)
    cmake_path(GET source PARENT_PATH folder)
    cmake_path(GET folder FILENAME group)
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${group})
  endforeach()
endfunction()
