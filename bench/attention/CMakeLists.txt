ferry_benchmark(attention main.cpp)
