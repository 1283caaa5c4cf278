ferry_example(seq2seq main.cpp pairs.cpp)
add_test(NAME example.seq2seq COMMAND ${CMAKE_COMMAND} -DPROGRAM=$<TARGET_FILE:seq2seq> -P
                                      ${CMAKE_CURRENT_SOURCE_DIR}/test.cmake)

file(WRITE ${CMAKE_CURRENT_BINARY_DIR}/few.tsv "ab\tba\nabc\tcba\nc\tc\n")
ferry_add_launched(example.seq2seq 2 cpu $<TARGET_FILE:seq2seq> few.tsv --steps 2 --batch 3 --width 4)
