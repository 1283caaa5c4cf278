ferry_benchmark(cudnn main.cpp)
