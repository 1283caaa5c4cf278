ferry_example(resnet main.cpp)
ferry_example(classify classify.cpp)
