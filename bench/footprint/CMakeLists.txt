# `run` compiles it as a user would. This is for the linters.
add_library(bench_footprint OBJECT EXCLUDE_FROM_ALL client.cpp)
target_link_libraries(bench_footprint PRIVATE ferry::ferry)
