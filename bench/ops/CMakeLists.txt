ferry_benchmark(sizes sizes.cpp)
