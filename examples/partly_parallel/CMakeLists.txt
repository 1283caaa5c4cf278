ferry_example(partly_parallel main.cpp)
add_test(NAME example.partly_parallel COMMAND partly_parallel)
ferry_add_launched(example.partly_parallel 8 cpu $<TARGET_FILE:partly_parallel>)
ferry_add_launched(example.partly_parallel 2 gpu $<TARGET_FILE:partly_parallel>)
