# The targets hostpin::shared and hostpin::static, from the prefix in which this file lies.
if(TARGET hostpin::shared)
    return()
endif()
get_filename_component(_hostpin "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)

add_library(hostpin::shared SHARED IMPORTED GLOBAL)
add_library(hostpin::static STATIC IMPORTED GLOBAL)
set_target_properties(hostpin::shared hostpin::static PROPERTIES
    INTERFACE_INCLUDE_DIRECTORIES "${_hostpin}/include")
set_target_properties(hostpin::static PROPERTIES IMPORTED_LOCATION
    "${_hostpin}/lib/${CMAKE_STATIC_LIBRARY_PREFIX}hostpin${CMAKE_STATIC_LIBRARY_SUFFIX}")

# The system libraries are those that `rustc --print native-static-libs` names.
if(WIN32)
    # The import library has the DLL's name inside, so the DLL keeps the one that cargo gave it.
    set_target_properties(hostpin::shared PROPERTIES
        IMPORTED_LOCATION "${_hostpin}/bin/hostpin_c.dll"
        IMPORTED_IMPLIB "${_hostpin}/lib/${CMAKE_STATIC_LIBRARY_PREFIX}hostpin.dll${CMAKE_STATIC_LIBRARY_SUFFIX}")
    target_link_libraries(hostpin::static INTERFACE kernel32 ntdll userenv ws2_32 dbghelp)
else()
    set_target_properties(hostpin::shared PROPERTIES
        IMPORTED_LOCATION "${_hostpin}/lib/libhostpin.so.1"
        IMPORTED_SONAME libhostpin.so.1)
    target_link_libraries(hostpin::static INTERFACE util rt pthread m dl)
endif()
unset(_hostpin)
