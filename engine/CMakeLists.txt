ferry_glob(sources *.cpp ops/*.cpp files/*.cpp compile/*.cpp compile/passes/*.cpp)
target_sources(ferry PRIVATE ${sources})

# The JSON library is headers only, so the installed package need not find it.
target_link_libraries(ferry PRIVATE ZLIB::ZLIB $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)
