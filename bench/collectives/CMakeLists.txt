ferry_benchmark(collectives main.cpp)

# On a few small cases: that both ways give the same gradients, and that the table and the plot can be made.
find_program(FERRY_PYTHON python3)
if(FERRY_PYTHON)
  add_test(NAME bench.collectives COMMAND ${FERRY_PYTHON} ${CMAKE_CURRENT_SOURCE_DIR}/run.py --largest 256 --program
                                          $<TARGET_FILE:bench_collectives> --plot collectives.svg)
endif()
