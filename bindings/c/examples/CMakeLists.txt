#   cmake -S bindings/c/examples -B target/examples
#   cmake --build target/examples
#   ctest --test-dir target/examples
cmake_minimum_required(VERSION 3.21)
project(hostpin_examples LANGUAGES C CXX)
set(CMAKE_CXX_STANDARD 17)
enable_testing()

# An installed hostpin, or else the one in this checkout.
find_package(hostpin QUIET)
if(NOT hostpin_FOUND)
    add_subdirectory(.. hostpin)
endif()

set(examples complement store devices layers)
if(UNIX)
    list(APPEND examples pins)  # It maps its file with mmap.
endif()

foreach(example ${examples})
    add_library(${example} OBJECT ${example}.cpp)
    target_link_libraries(${example} PRIVATE hostpin::static)
    foreach(library shared static)
        add_executable(${example}-${library} $<TARGET_OBJECTS:${example}>)
        target_link_libraries(${example}-${library} PRIVATE hostpin::${library})
        add_test(NAME ${example}-${library} COMMAND ${example}-${library})
    endforeach()
    # Windows looks for a DLL beside the program.
    if(WIN32)
        add_custom_command(TARGET ${example}-shared POST_BUILD
            COMMAND ${CMAKE_COMMAND} -E copy_if_different
                $<TARGET_FILE:hostpin::shared> $<TARGET_FILE_DIR:${example}-shared>)
    endif()
endforeach()

include(CheckLanguage)
check_language(CUDA)
if(CMAKE_CUDA_COMPILER)
    enable_language(CUDA)
    set(CMAKE_CUDA_STANDARD 17)
    add_executable(graph graph.cu)
    target_link_libraries(graph PRIVATE hostpin::static)
    add_test(NAME graph COMMAND graph)
    set_tests_properties(graph PROPERTIES SKIP_RETURN_CODE 77)  # There is no GPU.
else()
    message(STATUS "Skipping the graph example, which needs a CUDA compiler")
endif()
