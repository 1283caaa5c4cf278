# What pip builds. It compiles ferry, unless FERRY_BUILD names a build folder that has the package already:
#
#   pip wheel . -C cmake.define.FERRY_BUILD=$PWD/build
cmake_minimum_required(VERSION 3.25)
project(ferry_wheel LANGUAGES NONE)

set(FERRY_BUILD "" CACHE PATH "A build of ferry with FERRY_PYTHON_PACKAGE, for the Python that runs pip")
if(FERRY_BUILD)
  set(abi ${SKBUILD_SOABI})
  if(SKBUILD_SABI_COMPONENT)
    set(abi abi3)
  endif()
  if(NOT EXISTS ${FERRY_BUILD}/python/site/ferry/_core.${abi}.so)
    message(FATAL_ERROR "${FERRY_BUILD} has no package for this Python (${abi}); run pip with the Python that it was "
                        "built for, or leave FERRY_BUILD out")
  endif()
  install(SCRIPT ${FERRY_BUILD}/python/cmake_install.cmake COMPONENT python)
  return()
endif()

enable_language(CXX)
# pip has fetched the wheels in which DLPack's header and cuDNN's frontend ship, and put their folder on the path.
set(dlpack_wheels ${CMAKE_PREFIX_PATH})
list(TRANSFORM dlpack_wheels APPEND /tvm_ffi)
list(APPEND CMAKE_PREFIX_PATH ${dlpack_wheels})

set(FERRY_PYTHON_PACKAGE ON)
set(FERRY_INSTALL ON) # for the tools
add_subdirectory(../.. ferry)
