ferry_example(any_batch_dim main.cpp)
add_test(NAME example.any_batch_dim COMMAND any_batch_dim)
ferry_add_launched(example.any_batch_dim 3 cpu $<TARGET_FILE:any_batch_dim>)
ferry_add_launched(example.any_batch_dim 2 gpu $<TARGET_FILE:any_batch_dim>)
