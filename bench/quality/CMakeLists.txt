if(FERRY_MODELS)
  ferry_benchmark(quality main.cpp)
  target_link_libraries(bench_quality PRIVATE ferry::models CLI11::CLI11)
  target_compile_options(bench_quality PRIVATE -O0) # CLI11 takes long to optimise
endif()
