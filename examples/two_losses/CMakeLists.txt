ferry_example(two_losses main.cpp)
add_test(NAME example.two_losses COMMAND two_losses)
