ferry_benchmark(steps main.cpp)
