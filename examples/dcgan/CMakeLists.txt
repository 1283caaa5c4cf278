ferry_example(dcgan main.cpp)
add_test(NAME example.dcgan COMMAND dcgan --images 64 --epochs 1 --batch 16 --width 4)
