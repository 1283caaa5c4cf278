ferry_example(seq2seq main.cpp pairs.cpp)
add_test(NAME example.seq2seq COMMAND ${CMAKE_COMMAND} -DPROGRAM=$<TARGET_FILE:seq2seq> -P
                                      ${CMAKE_CURRENT_SOURCE_DIR}/test.cmake)
