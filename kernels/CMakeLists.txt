ferry_glob(common *.cpp)
ferry_glob(cpu cpu/*.cpp)
target_sources(ferry_objects PRIVATE ${common} ${cpu})
target_include_directories(ferry_objects SYSTEM PRIVATE ${FERRY_OPENBLAS_INCLUDE_DIR})
target_compile_definitions(ferry_objects PRIVATE FERRY_OPENBLAS_FILE="${FERRY_OPENBLAS_LIBRARY}")
# Nothing reads errno or the floating-point flags, and keeping them exact stops loops from vectorising.
set_source_files_properties(${cpu} TARGET_DIRECTORY ferry_objects PROPERTIES SKIP_PRECOMPILE_HEADERS ON COMPILE_OPTIONS
                            "-fno-math-errno;-fno-trapping-math")

if(NOT FERRY_CUDA)
  target_sources(ferry_objects PRIVATE cuda/absent.cpp)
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
add_dependencies(ferry_objects ferry_embedded_files)
target_sources(ferry_objects PRIVATE ${cuda} ${embedded})
target_compile_definitions(ferry_objects PRIVATE FERRY_CUDA_LIBRARY_DIR="${CUDAToolkit_LIBRARY_DIR}")

# Convolution needs cuDNN's headers, and its attention the frontend's too. Without them other paths run.
function(ferry_cudnn_sources options)
  list(TRANSFORM ARGN PREPEND cuda/cudnn/)
  target_sources(ferry_objects PRIVATE ${ARGN})
  set_property(SOURCE ${ARGN} TARGET_DIRECTORY ferry_objects PROPERTY COMPILE_OPTIONS ${options})
endfunction()

set(has_cudnn $<BOOL:${FERRY_CUDNN_INCLUDE_DIR}>)
set(has_frontend $<AND:${has_cudnn},$<BOOL:${FERRY_CUDNN_FRONTEND_INCLUDE_DIR}>>)
ferry_cudnn_sources("-DFERRY_CUDNN=${has_cudnn};-DFERRY_CUDNN_FRONTEND=${has_frontend}" absent.cpp)
if(NOT FERRY_CUDNN_INCLUDE_DIR)
  return()
endif()
set(cudnn -isystem${FERRY_CUDNN_INCLUDE_DIR})
ferry_cudnn_sources(${cudnn} library.cpp plan.cpp convolution.cpp)
if(NOT FERRY_CUDNN_FRONTEND_INCLUDE_DIR)
  return()
endif()
ferry_cudnn_sources(${cudnn} attention.cpp)

# One of the frontend's headers finds another as ../include/, whatever their folder is called.
set(alias ${CMAKE_CURRENT_BINARY_DIR}/cudnn-frontend/include)
file(CONFIGURE OUTPUT ${alias}/cudnn_frontend_Logging.h CONTENT "#include <cudnn_frontend_Logging.h>\n")
# It only builds graphs, so it is not worth the minutes that optimising it takes.
ferry_cudnn_sources("${cudnn};-isystem${FERRY_CUDNN_FRONTEND_INCLUDE_DIR};-isystem${alias};-O0;-g0" flash_graph.cpp)
set_property(SOURCE cuda/cudnn/flash_graph.cpp TARGET_DIRECTORY ferry_objects PROPERTY SKIP_PRECOMPILE_HEADERS ON)
