ferry_example(fashion_mlp main.cpp)
add_test(NAME example.fashion_mlp COMMAND fashion_mlp --epochs 1)
set_tests_properties(example.fashion_mlp PROPERTIES PASS_REGULAR_EXPRESSION "accuracy (8[0-9]|9[0-9]|100)\\.")
