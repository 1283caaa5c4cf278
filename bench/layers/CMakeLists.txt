ferry_benchmark(layers main.cpp)
