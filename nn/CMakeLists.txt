ferry_glob(sources *.cpp)
target_sources(ferry PRIVATE ${sources})
