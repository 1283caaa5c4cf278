ferry_sources_under(common support runtime ir ops)
ferry_sources_under(cpu cpu/ops cpu/runtime)
target_sources(ferry_objects PRIVATE ${common} ${cpu})
target_link_libraries(ferry_objects PRIVATE ferry_openblas_headers)
target_compile_definitions(ferry_objects PRIVATE FERRY_OPENBLAS_FILE="${FERRY_OPENBLAS_LIBRARY}")
# Nothing reads errno or the floating-point flags, and keeping them exact stops loops from vectorising.
set_source_files_properties(${cpu} TARGET_DIRECTORY ferry_objects PROPERTIES SKIP_PRECOMPILE_HEADERS ON COMPILE_OPTIONS
                            "-fno-math-errno;-fno-trapping-math")

if(TARGET ferry_onednn_headers)
  target_sources(ferry_objects PRIVATE cpu/onednn/library.cpp cpu/onednn/convolution.cpp)
  target_link_libraries(ferry_objects PRIVATE ferry_onednn_headers)
  set_source_files_properties(cpu/onednn/library.cpp cpu/onednn/convolution.cpp TARGET_DIRECTORY ferry_objects
                              PROPERTIES SKIP_PRECOMPILE_HEADERS ON)
else()
  target_sources(ferry_objects PRIVATE cpu/onednn/absent.cpp)
endif()

if(NOT FERRY_CUDA)
  target_sources(ferry_objects PRIVATE cuda/absent.cpp)
  return()
endif()

ferry_sources_under(cuda cuda/runtime cuda/codegen cuda/ops)
ferry_glob(device_code ir/scalar.h ops/ctc_step.h ops/prefix.h ops/window.h cuda/device/*/*)
set(embedded ${CMAKE_CURRENT_BINARY_DIR}/embedded_files.cpp)
add_custom_command(
  OUTPUT ${embedded}
  COMMAND ${CMAKE_COMMAND} -DOUTPUT=${embedded} -DROOT=${PROJECT_SOURCE_DIR} "-DFILES=${device_code}"
          -P ${PROJECT_SOURCE_DIR}/cmake/embed.cmake
  DEPENDS ${device_code} ${PROJECT_SOURCE_DIR}/cmake/embed.cmake
  VERBATIM)
add_custom_target(ferry_embedded_files DEPENDS ${embedded})
add_dependencies(ferry_objects ferry_embedded_files)
target_sources(ferry_objects PRIVATE ${cuda} ${embedded})
target_compile_definitions(ferry_objects PRIVATE FERRY_CUDA_LIBRARY_DIR="${CUDAToolkit_LIBRARY_DIR}")

# Convolution needs cuDNN's headers, and its attention the frontend's too. Without them other paths run.
target_sources(ferry_objects PRIVATE cuda/cudnn/absent.cpp cuda/cudnn/fallback.cpp)
set_property(SOURCE cuda/cudnn/absent.cpp TARGET_DIRECTORY ferry_objects PROPERTY COMPILE_DEFINITIONS
             FERRY_CUDNN=$<TARGET_EXISTS:ferry_cudnn_headers>
             FERRY_CUDNN_FRONTEND=$<TARGET_EXISTS:ferry_cudnn_frontend_headers>)
if(NOT TARGET ferry_cudnn_headers)
  return()
endif()
target_sources(ferry_objects PRIVATE cuda/cudnn/library.cpp cuda/cudnn/plan.cpp cuda/cudnn/convolution.cpp)
target_link_libraries(ferry_objects PRIVATE ferry_cudnn_headers)
if(NOT TARGET ferry_cudnn_frontend_headers)
  return()
endif()
target_sources(ferry_objects PRIVATE cuda/cudnn/attention.cpp cuda/cudnn/flash_graph.cpp)
target_link_libraries(ferry_objects PRIVATE ferry_cudnn_frontend_headers)

# One of the frontend's headers finds another as ../include/, whatever their folder is called.
set(alias ${CMAKE_CURRENT_BINARY_DIR}/cudnn-frontend/include)
file(CONFIGURE OUTPUT ${alias}/cudnn_frontend_Logging.h CONTENT "#include <cudnn_frontend_Logging.h>\n")
# The folder comes after the compiler's own, so that it cannot hide the real header. The frontend only builds graphs, so
# it is not worth the minutes that optimising it takes.
set_source_files_properties(cuda/cudnn/flash_graph.cpp TARGET_DIRECTORY ferry_objects
                            PROPERTIES COMPILE_OPTIONS "-idirafter${alias};-O0;-g0" SKIP_PRECOMPILE_HEADERS ON)
