ferry_glob(sources *.cpp)
target_sources(ferry_objects PRIVATE ${sources})
