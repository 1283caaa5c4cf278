# Tests that need several processes. tests/support/groups.h says how to add a case.
target_link_libraries(ferry_tests PRIVATE ${CMAKE_DL_LIBS})

foreach(count 2 3 4)
  ferry_add_launched(processes.${count} ${count} cpu $<TARGET_FILE:ferry_tests> [processes] --abort)
endforeach()
foreach(count 2 4)
  ferry_add_launched(processes.${count} ${count} gpu $<TARGET_FILE:ferry_tests> [processes] --abort)
endforeach()
