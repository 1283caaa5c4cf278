ferry_example(dcgan main.cpp)
add_test(NAME example.dcgan COMMAND dcgan --images 64 --epochs 1 --batch 16 --width 4)
ferry_add_launched(example.dcgan 2 cpu $<TARGET_FILE:dcgan> --images 15 --epochs 1 --batch 5 --width 2 --output launched.png)
