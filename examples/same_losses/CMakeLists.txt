ferry_example(same_losses main.cpp)
target_link_libraries(same_losses PRIVATE Threads::Threads)
add_test(NAME example.same_losses COMMAND same_losses)
ferry_add_launched(example.same_losses 3 cpu $<TARGET_FILE:same_losses>)
ferry_add_launched(example.same_losses 2 gpu $<TARGET_FILE:same_losses>)

ferry_example(same_bits curves.cpp)
add_test(NAME example.same_bits COMMAND same_bits --steps 5)

if(FERRY_MPI AND FERRY_MODELS)
  set(check ${CMAKE_CURRENT_SOURCE_DIR}/fingerprints $<TARGET_FILE_DIR:same_bits>)
  add_test(NAME cpu.example.fingerprints COMMAND ${check} cpu 2 dcgan gpt2)
  add_test(NAME gpu.large.example.fingerprints COMMAND ${check} gpu 200 CONFIGURATIONS long)
  set_tests_properties(cpu.example.fingerprints gpu.large.example.fingerprints
                       PROPERTIES SKIP_RETURN_CODE 77 TIMEOUT 900 RUN_SERIAL ON ENVIRONMENT MPIEXEC=${MPIEXEC_EXECUTABLE})
endif()

# The mistake that makes a GAN differ without a word in other engines: dropping the result of `.to`.
file(WRITE ${CMAKE_CURRENT_BINARY_DIR}/dropped.cpp
     "#include <ferry/tensor.h>\nvoid place(const ferry::Tensor& x) { x.to(ferry::cuda()); }\n")
add_test(NAME example.same_losses.dropped_to
         COMMAND ${CMAKE_CXX_COMPILER} -std=c++20 -fsyntax-only -I${PROJECT_SOURCE_DIR}/engine/include
                 -I${PROJECT_SOURCE_DIR}/kernels/include dropped.cpp)
set_tests_properties(example.same_losses.dropped_to PROPERTIES PASS_REGULAR_EXPRESSION "warning:.*nodiscard")
