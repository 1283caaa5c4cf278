ferry_example(unet main.cpp)
