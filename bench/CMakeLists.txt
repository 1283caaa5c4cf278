# A Google Benchmark program, built as bench/bin/<name>.
function(ferry_benchmark name)
  add_executable(bench_${name} ${ARGN})
  ferry_own_target(bench_${name})
  target_link_libraries(bench_${name} PRIVATE ferry::ferry benchmark::benchmark)
  set_target_properties(bench_${name} PROPERTIES OUTPUT_NAME ${name} RUNTIME_OUTPUT_DIRECTORY
                                                                     ${PROJECT_BINARY_DIR}/bench/bin)
endfunction()

ferry_add_subfolders()
