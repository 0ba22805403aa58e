cmake_minimum_required(VERSION 3.21)
project(hipattn_example LANGUAGES CXX)

find_package(hipattn 0.1 REQUIRED)

add_executable(attention attention.cpp)
target_link_libraries(attention PRIVATE hipattn::hipattn)
target_compile_definitions(attention PRIVATE EMULATOR_SOURCES="${hipattn_EMULATOR_SOURCES}")
