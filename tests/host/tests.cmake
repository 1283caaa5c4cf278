add_executable(host ${CMAKE_CURRENT_LIST_DIR}/main.cpp)
ferry_own_target(host)
target_compile_options(host PRIVATE -O0)
target_link_libraries(host PRIVATE ferry::ferry Threads::Threads)

foreach(device cpu cuda)
  foreach(scenario guest exits_with_statics exits_beside_a_thread exits_from_a_thread stays_flat)
    string(REPLACE cuda gpu test ${device}.host.${scenario})
    add_test(NAME ${test} COMMAND host ${scenario} ${device})
    set_tests_properties(${test} PROPERTIES SKIP_RETURN_CODE 77 TIMEOUT 300 FAIL_REGULAR_EXPRESSION .)
  endforeach()
endforeach()
ferry_add_launched(host.joins 2 cpu $<TARGET_FILE:host> joins cpu)

if(NOT FERRY_INSTALL)
  return()
endif()
add_test(NAME info COMMAND ferry-info)
set_tests_properties(info PROPERTIES ENVIRONMENT FERRY_VIRTUAL_GPUS=3)

if(FERRY_CUDA AND FERRY_CUDNN_INCLUDE_DIR AND FERRY_NCCL_INCLUDE_DIR)
  add_library(hollow SHARED ${CMAKE_CURRENT_LIST_DIR}/hollow.cpp)
  set_target_properties(hollow PROPERTIES LIBRARY_OUTPUT_DIRECTORY hollow NO_SONAME ON)
  set(major ${CUDAToolkit_VERSION_MAJOR})
  foreach(name cuda.so.1 nvrtc.so.${major} cublasLt.so.${major} cudnn.so.9 nccl.so.2)
    add_custom_command(TARGET hollow POST_BUILD COMMAND ${CMAKE_COMMAND} -E copy $<TARGET_FILE:hollow> hollow/lib${name})
  endforeach()
  add_test(NAME info.old_libraries COMMAND ferry-info)
  set_tests_properties(
    info.old_libraries
    PROPERTIES ENVIRONMENT LD_LIBRARY_PATH=$<TARGET_FILE_DIR:hollow> PASS_REGULAR_EXPRESSION
               "driver is too old.*NVRTC is too old.*cuBLASLt is too old.*cuDNN is too old.*NCCL is too old.*cpu:0[^\n]*ok")
endif()
