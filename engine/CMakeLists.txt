ferry_glob(sources *.cpp ops/*.cpp)
target_sources(ferry PRIVATE ${sources})
