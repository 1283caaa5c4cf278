# The Python package, as its users get it: python.install puts the wheel into a new environment, and the rest run there.
set(environment ${CMAKE_CURRENT_BINARY_DIR}/python_environment)
if(NOT TARGET ferry_python)
  add_test(NAME cpu.python COMMAND sh -c "echo the Python package is not part of this build; exit 77")
  set_tests_properties(cpu.python PROPERTIES SKIP_RETURN_CODE 77)
  return()
endif()

get_target_property(interpreter ferry_python FERRY_INTERPRETER)
add_test(NAME python.install COMMAND ${interpreter} -B ${CMAKE_CURRENT_LIST_DIR}/install.py ${CMAKE_COMMAND}
                                     ${PROJECT_BINARY_DIR} ${environment})
set_tests_properties(python.install PROPERTIES FIXTURES_SETUP python)

set(run ${environment}/bin/python -B ${CMAKE_CURRENT_LIST_DIR}/run.py)
add_test(NAME cpu.python COMMAND ${run} cpu)
add_test(NAME gpu.python COMMAND ${run} cuda)
set_tests_properties(gpu.python PROPERTIES ENVIRONMENT "${gpu_environment}")
set_tests_properties(cpu.python gpu.python PROPERTIES SKIP_RETURN_CODE 77 TIMEOUT 900)

foreach(script mpi4py_job interrupted_job)
  ferry_add_launched(python.${script} 2 cpu ${environment}/bin/python -B ${CMAKE_CURRENT_LIST_DIR}/${script}.py)
  set_tests_properties(cpu.python.${script} PROPERTIES FIXTURES_REQUIRED python)
endforeach()
set_tests_properties(cpu.python.interrupted_job PROPERTIES PASS_REGULAR_EXPRESSION "Ctrl-C has ended the wait")
set_tests_properties(cpu.python gpu.python PROPERTIES FIXTURES_REQUIRED python)
