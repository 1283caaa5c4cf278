ferry_example(unet main.cpp)
add_test(NAME example.unet COMMAND unet --model-parallel --devices cpu:0,cpu:1 --steps 150 --batch 4 --width 4 --output denoised.png)
set_tests_properties(example.unet PROPERTIES PASS_REGULAR_EXPRESSION "test images: 0\\.[01]") # against 0.32
