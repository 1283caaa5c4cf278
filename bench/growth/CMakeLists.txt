ferry_benchmark(growth main.cpp)
target_compile_options(bench_growth PRIVATE -O0) # its time is spent in the library

add_test(NAME bench.growth COMMAND bench_growth --tiny)
