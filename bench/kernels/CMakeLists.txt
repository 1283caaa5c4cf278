ferry_benchmark(kernels main.cpp)
