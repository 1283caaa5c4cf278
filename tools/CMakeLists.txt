add_executable(ferry-info info.cpp)
ferry_own_target(ferry-info)
target_link_libraries(ferry-info PRIVATE ferry::static)
set_target_properties(ferry-info PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
