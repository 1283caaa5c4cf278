ferry_example(dcgan main.cpp)
