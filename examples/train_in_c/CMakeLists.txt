enable_language(C)
add_executable(train_in_c main.c)
ferry_own_target(train_in_c)
target_link_libraries(train_in_c PRIVATE ferry::shared)
set_target_properties(train_in_c PROPERTIES C_STANDARD 99 C_EXTENSIONS OFF
                                            RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/examples/bin)
add_test(NAME example.train_in_c COMMAND train_in_c)
add_test(NAME gpu.example.train_in_c COMMAND train_in_c cuda on_gpu.safetensors)
set_tests_properties(gpu.example.train_in_c PROPERTIES SKIP_REGULAR_EXPRESSION "cuda:0 is not available")
