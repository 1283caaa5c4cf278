cmake_minimum_required(VERSION 3.25)
project(ferry VERSION 0.1.0 LANGUAGES CXX DESCRIPTION "A tensor and autograd engine for one GPU or many")

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()

option(FERRY_TESTS "Build the tests" ${PROJECT_IS_TOP_LEVEL})
option(FERRY_EXAMPLES "Build the examples" ${PROJECT_IS_TOP_LEVEL})
option(FERRY_BENCHMARKS "Build the benchmarks" ${PROJECT_IS_TOP_LEVEL})
option(FERRY_WERROR "Treat compiler warnings as errors" OFF)

include(GNUInstallDirs)
include(third_party/dependencies.cmake)

# How ferry's own targets are compiled. Nothing here reaches a consumer.
function(ferry_own_target target)
  set_target_properties(${target} PROPERTIES CXX_EXTENSIONS OFF COMPILE_WARNING_AS_ERROR ${FERRY_WERROR})
  target_compile_options(${target} PRIVATE -Wall -Wextra -Wpedantic)
  target_compile_definitions(${target} PRIVATE FERRY_CUDA=$<BOOL:${FERRY_CUDA}>)
  target_include_directories(${target} PRIVATE ${ferry_SOURCE_DIR})
  if(FERRY_CUDA)
    target_include_directories(${target} SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
  endif()
endfunction()

# The sources that match the patterns, relative to the calling folder.
function(ferry_glob variable)
  file(GLOB files CONFIGURE_DEPENDS ${ARGN})
  set(${variable} ${files} PARENT_SCOPE)
endfunction()

# Adds each folder beside the caller that has a CMakeLists.txt.
function(ferry_add_subfolders)
  ferry_glob(lists */CMakeLists.txt)
  foreach(list IN LISTS lists)
    cmake_path(GET list PARENT_PATH folder)
    add_subdirectory(${folder})
  endforeach()
endfunction()

add_library(ferry)
add_library(ferry::ferry ALIAS ferry)
ferry_own_target(ferry)
set_target_properties(ferry PROPERTIES POSITION_INDEPENDENT_CODE ON)
target_compile_features(ferry PUBLIC cxx_std_20)
target_compile_options(ferry PRIVATE -fno-semantic-interposition)
target_link_options(ferry PRIVATE -Wl,-Bsymbolic-functions)
target_link_libraries(ferry PRIVATE Threads::Threads ${CMAKE_DL_LIBS})

# A third of the time to compile a file goes into the standard library's headers.
set(FERRY_STANDARD_HEADERS <algorithm> <array> <atomic> <cmath> <functional> <map> <memory> <mutex> <numeric> <optional>
                           <shared_mutex> <span> <sstream> <string> <unordered_map> <vector>)
target_precompile_headers(ferry PRIVATE ${FERRY_STANDARD_HEADERS})

foreach(layer kernels engine comm nn)
  add_subdirectory(${layer})
  target_include_directories(ferry PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/${layer}/include>)
  install(DIRECTORY ${layer}/include/ TYPE INCLUDE)
endforeach()
include(cmake/install.cmake)
include(cmake/launched.cmake)

if(FERRY_TESTS)
  enable_testing()
endif()
if(FERRY_EXAMPLES)
  add_subdirectory(examples)
endif()
if(FERRY_BENCHMARKS)
  add_subdirectory(bench)
endif()
if(FERRY_TESTS)
  add_subdirectory(tests)
endif()
