# A project that enables only C, and links the static library.
cmake_minimum_required(VERSION 3.25)
project(in_c LANGUAGES C)
find_package(ferry REQUIRED)
add_executable(in_c main.c)
target_link_libraries(in_c PRIVATE ferry::static)
