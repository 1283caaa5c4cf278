ferry_glob(common *.cpp)
ferry_glob(cpu cpu/*.cpp)
target_sources(ferry PRIVATE ${common} ${cpu})
target_include_directories(ferry SYSTEM PRIVATE ${FERRY_OPENBLAS_INCLUDE_DIR})
target_compile_definitions(ferry PRIVATE FERRY_OPENBLAS_FILE="${FERRY_OPENBLAS_LIBRARY}")
# Nothing reads errno or the floating-point flags, and keeping them exact stops loops from vectorising.
set_source_files_properties(${cpu} TARGET_DIRECTORY ferry PROPERTIES COMPILE_OPTIONS
                            "-fno-math-errno;-fno-trapping-math")

if(NOT FERRY_CUDA)
  target_sources(ferry PRIVATE cuda/absent.cpp)
  return()
endif()

ferry_glob(cuda cuda/*.cpp)
list(FILTER cuda EXCLUDE REGEX "absent\\.cpp$")
ferry_glob(device_code scalar.h window.h cuda/device/*.cuh)
set(embedded ${CMAKE_CURRENT_BINARY_DIR}/embedded_files.cpp)
add_custom_command(
  OUTPUT ${embedded}
  COMMAND ${CMAKE_COMMAND} -DOUTPUT=${embedded} "-DFILES=${device_code}" -P ${PROJECT_SOURCE_DIR}/cmake/embed.cmake
  DEPENDS ${device_code} ${PROJECT_SOURCE_DIR}/cmake/embed.cmake
  VERBATIM)
add_custom_target(ferry_embedded_files DEPENDS ${embedded})
add_dependencies(ferry ferry_embedded_files)
target_sources(ferry PRIVATE ${cuda} ${embedded})
target_compile_definitions(ferry PRIVATE FERRY_CUDA_LIBRARY_DIR="${CUDAToolkit_LIBRARY_DIR}")
