ferry_add_script(bench.agreement ${CMAKE_CURRENT_LIST_DIR}/agreement.py)
