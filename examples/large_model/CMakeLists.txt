if(NOT FERRY_MODELS)
  return()
endif()

ferry_example(large_model main.cpp)
target_link_libraries(large_model PRIVATE ferry::models)
add_test(NAME example.large_model COMMAND large_model --width 64 --layers 1 --vocabulary 50 --length 4 --device cpu)

# At its full size it takes 40 GiB of one GPU, or 6 GiB of each of eight, and 18 GB of disk.
add_test(NAME gpu.large.example.large_model COMMAND large_model --folder full_size CONFIGURATIONS long)
set_tests_properties(gpu.large.example.large_model PROPERTIES ENVIRONMENT FERRY_VIRTUAL_GPUS=8 RUN_SERIAL ON TIMEOUT 900
                                                              SKIP_REGULAR_EXPRESSION "it needs 8 GPUs")
