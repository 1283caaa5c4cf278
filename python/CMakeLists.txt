# The Python package, put together in site/ferry/ of this folder's build. The install component `python` is the wheel's
# content. The module holds the static libraries, since it calls the C API's table from the inside.

# The default is not cached, so that an environment that scripts/setup makes later is used.
if(NOT Python_EXECUTABLE)
  find_program(default_python NAMES ${ferry_SOURCE_DIR}/.deps/python/bin/python python3 NO_CACHE)
  set(Python_EXECUTABLE ${default_python})
endif()
if(CMAKE_VERSION VERSION_GREATER_EQUAL 3.26)
  set(stable_abi OPTIONAL_COMPONENTS Development.SABIModule)
endif()
find_package(Python 3.11 QUIET COMPONENTS Interpreter Development.Module ${stable_abi})
if(Python_FOUND)
  if(NOT TARGET Python::SABIModule)
    add_library(Python::SABIModule INTERFACE IMPORTED) # nanobind asks for it, and on Linux there is nothing to link
  endif()
  execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir OUTPUT_VARIABLE nanobind_folder
                  OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  find_path(nanobind_config nanobind-config.cmake PATHS ${nanobind_folder} NO_DEFAULT_PATH NO_CACHE)
endif()

if(NOT Python_FOUND)
  set(why_not "Python 3.11 or later with its headers was not found; run scripts/setup test, or set Python_EXECUTABLE")
elseif(NOT nanobind_config)
  set(why_not "${Python_EXECUTABLE} has no nanobind; run scripts/setup test")
elseif(NOT TARGET ferry_dlpack_headers OR NOT FERRY_MODELS)
  set(why_not "it needs DLPack and ferry::models")
else()
  set(why_not "")
endif()
string(COMPARE EQUAL "${why_not}" "" is_in)
ferry_note_part(Python ${is_in} "package for Python" "${why_not}")
if(NOT is_in)
  if(SKBUILD)
    message(FATAL_ERROR "ferry's Python package cannot be built: ${why_not}")
  endif()
  return()
endif()
include(${nanobind_config}/nanobind-config.cmake)

set(package ${CMAKE_CURRENT_BINARY_DIR}/site/ferry)
ferry_glob(sources bindings/*.cpp)
nanobind_add_module(ferry_python STABLE_ABI NB_SUPPRESS_WARNINGS NB_DOMAIN ferry ${sources})
ferry_own_target(ferry_python)
target_link_libraries(ferry_python PRIVATE ferry::models_static ferry_dlpack_headers)
target_precompile_headers(ferry_python PRIVATE bindings/bindings.h)
target_link_options(ferry_python PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)

# dlopen looks in these first, so the vendors' wheels serve where they are installed, as they do for PyTorch. They go in
# an RPATH: a RUNPATH would switch off the interpreter's own, by which conda's finds the libstdc++ that its packages need.
target_link_options(ferry_python PRIVATE LINKER:--disable-new-dtags)
set(wheels nvidia/cu13 nvidia/cuda_nvrtc nvidia/cuda_runtime nvidia/cublas nvidia/cudnn nvidia/nccl scipy_openblas32)
list(TRANSFORM wheels REPLACE ".+" "$ORIGIN/../\\0/lib")
set_target_properties(ferry_python PROPERTIES OUTPUT_NAME _core LIBRARY_OUTPUT_DIRECTORY ${package}
                                              INSTALL_RPATH "${wheels}" BUILD_WITH_INSTALL_RPATH ON
                                              FERRY_INTERPRETER ${Python_EXECUTABLE})

file(GLOB_RECURSE modules CONFIGURE_DEPENDS ferry/*.py)
add_custom_command(
  OUTPUT ${package}/_core.pyi
  COMMAND ${Python_EXECUTABLE} -B ${CMAKE_CURRENT_SOURCE_DIR}/generate.py ${package}
  DEPENDS ferry_python generate.py ${modules}
  VERBATIM)
add_custom_target(ferry_python_package ALL DEPENDS ${package}/_core.pyi)

set(for_wheel COMPONENT python EXCLUDE_FROM_ALL)
install(TARGETS ferry_python LIBRARY DESTINATION ferry ${for_wheel})
install(DIRECTORY ${package} DESTINATION . ${for_wheel} PATTERN __pycache__ EXCLUDE PATTERN *.so EXCLUDE)
foreach(tool ferry-info ferry-generate ferry-finetune)
  if(TARGET ${tool})
    install(TARGETS ${tool} RUNTIME DESTINATION ferry/bin ${for_wheel})
  endif()
endforeach()
