# The calls that ferry makes for several GPUs, checked without any by a stand-in driver. controls.h lists its machines.
if(NOT FERRY_CUDA)
  return()
endif()

# It has a vendor's file name, so it is kept in a folder that only these tests have the loader search.
function(ferry_add_stand_in name version)
  list(TRANSFORM ARGN PREPEND ${CMAKE_CURRENT_LIST_DIR}/)
  add_library(${name}_stand_in SHARED ${ARGN})
  ferry_own_target(${name}_stand_in)
  target_compile_features(${name}_stand_in PRIVATE cxx_std_20)
  target_compile_options(${name}_stand_in PRIVATE -O0)
  set_target_properties(${name}_stand_in PROPERTIES OUTPUT_NAME ${name} SOVERSION ${version} LIBRARY_OUTPUT_DIRECTORY
                                                                                             stand_in_driver)
endfunction()
ferry_add_stand_in(cuda 1 library.cpp kernels.cpp)
ferry_add_stand_in(nvrtc ${CUDAToolkit_VERSION_MAJOR} nvrtc.cpp)

set(cases ${CMAKE_CURRENT_LIST_DIR}/driver_test.cpp ${CMAKE_CURRENT_LIST_DIR}/shapes_test.cpp)
list(FILTER cases INCLUDE REGEX "(${FERRY_TEST_FILES}.)")
target_sources(ferry_tests PRIVATE ${cases})

function(ferry_add_driver_cases machine name filter)
  set(environment FERRY_TEST_MACHINE=${machine} FERRY_CACHE_DIR= FERRY_THREADS=1 FERRY_STRICT= FERRY_VIRTUAL_GPUS=)
  if(machine STREQUAL one_gpu)
    list(APPEND environment ${gpu_environment})
  endif()
  if(TARGET nccl_stand_in)
    list(APPEND environment FERRY_TEST_NCCL=$<TARGET_FILE:nccl_stand_in>)
  endif()
  ferry_add_cases(cpu.driver.${machine}.${name} ${filter} 1 ${environment})
  set_property(TEST cpu.driver.${machine}.${name}.0 PROPERTY ENVIRONMENT_MODIFICATION
               LD_LIBRARY_PATH=path_list_prepend:$<TARGET_FILE_DIR:cuda_stand_in>)
endfunction()

foreach(machine peers no_peers denied_peers broken_peers one_gpu)
  ferry_add_driver_cases(${machine} copies [driver])
  ferry_add_driver_cases(${machine} nccl [driver-nccl])
  ferry_add_driver_cases(${machine} old_nccl [driver-old-nccl])
endforeach()
ferry_add_driver_cases(peers contracts [driver-contracts])
ferry_add_driver_cases(peers shapes [driver-shapes])
ferry_add_driver_cases(one_gpu strict [strict])
