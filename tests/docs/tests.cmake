find_program(FERRY_PYTHON python3)
if(FERRY_PYTHON)
  add_test(NAME docs COMMAND ${FERRY_PYTHON} -B ${CMAKE_CURRENT_LIST_DIR}/check.py ${CMAKE_CXX_COMPILER}
                             $<TARGET_FILE:ferry_shared>)
else()
  add_test(NAME docs COMMAND sh -c "echo there is no Python; exit 77")
endif()
set_tests_properties(docs PROPERTIES SKIP_RETURN_CODE 77)
