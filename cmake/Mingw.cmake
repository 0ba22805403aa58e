# A toolchain file: builds for Windows with Debian's MinGW-w64, and has ctest run the programs under Wine.

set(CMAKE_SYSTEM_NAME Windows)
set(CMAKE_SYSTEM_PROCESSOR AMD64)
set(CMAKE_CXX_COMPILER x86_64-w64-mingw32-g++-posix)
# MSVC has none of GNU's extensions.
set(CMAKE_CXX_FLAGS_INIT -pedantic-errors)
# Wine would not find the compiler's DLLs.
set(CMAKE_EXE_LINKER_FLAGS_INIT -static)
set(CMAKE_CROSSCOMPILING_EMULATOR wine)
