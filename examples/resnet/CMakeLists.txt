ferry_example(resnet main.cpp)
ferry_example(classify classify.cpp)
add_test(NAME example.resnet COMMAND resnet --images 1500 --epochs 1 --batch 20 --width 4 --lr 0.02)
set_tests_properties(example.resnet PROPERTIES PASS_REGULAR_EXPRESSION "accuracy ([3-9][0-9]|100)\\.")
