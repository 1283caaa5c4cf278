ferry_example(factor_model main.cpp)
add_test(NAME example.factor_model COMMAND factor_model)
ferry_add_launched(example.factor_model 4 cpu $<TARGET_FILE:factor_model>)
ferry_add_launched(example.factor_model 4 gpu $<TARGET_FILE:factor_model>)
