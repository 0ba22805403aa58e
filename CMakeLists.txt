# The C++ library, which needs no torch, and its tests. The Python package is built by setup.py.
cmake_minimum_required(VERSION 3.21)
file(STRINGS pyproject.toml version REGEX "^version = ")
string(REGEX MATCH "[0-9]+[.][0-9]+[.][0-9]+" version "${version}")
project(hipattn VERSION ${version} LANGUAGES CXX)

set(HIPATTN_BACKEND cpu CACHE STRING "Where kernels run: cpu (the lane emulator), rocm or cuda")
set_property(CACHE HIPATTN_BACKEND PROPERTY STRINGS cpu rocm cuda)
set(HIPATTN_TARGETS "" CACHE STRING "GPU targets, such as gfx942;gfx1201 or sm_80+PTX;sm_90")
set(HIPATTN_ROCWMMA_INCLUDE "$ENV{HIPATTN_ROCWMMA_INCLUDE}" CACHE PATH "A folder that holds rocwmma/")
string(COMPARE EQUAL "${CMAKE_SYSTEM_NAME}" Linux HIPATTN_WITH_EMULATOR)
option(HIPATTN_BUILD_TESTS "Build the C++ tests" ${PROJECT_IS_TOP_LEVEL})
option(HIPATTN_WARNINGS_AS_ERRORS "Fail on a warning in host code" OFF)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
if(MSVC)
  set(CMAKE_CXX_STANDARD 20)  # for designated initialisers, which GCC and clang also take in C++17
  add_compile_options(/permissive- /utf-8 /DNOMINMAX)
else()
  add_compile_options(-Wall -Wextra -Wno-missing-field-initializers $<$<BOOL:${HIPATTN_WARNINGS_AS_ERRORS}>:-Werror>)
endif()

find_program(HIPATTN_CCACHE ccache)
if(HIPATTN_CCACHE AND NOT DEFINED CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${HIPATTN_CCACHE})
endif()

set(HIPATTN_CSRC ${PROJECT_SOURCE_DIR}/csrc)
set(HIPATTN_INCLUDE_DIRS ${HIPATTN_CSRC} ${HIPATTN_CSRC}/include ${PROJECT_BINARY_DIR}/generated)
include(cmake/Backend.cmake)

# For this folder and the tests. A project that adds it sees only the public headers.
include_directories(${HIPATTN_INCLUDE_DIRS})

# Plans and launches.
file(GLOB host_sources CONFIGURE_DEPENDS csrc/host/*/*.cpp)
add_library(hipattn_host STATIC ${host_sources})
target_include_directories(hipattn_host PUBLIC $<BUILD_INTERFACE:${HIPATTN_CSRC}/include>)
target_compile_features(hipattn_host PUBLIC cxx_std_17)

find_package(Threads REQUIRED)
if(HIPATTN_WITH_EMULATOR)
  file(GLOB emulator_sources CONFIGURE_DEPENDS csrc/emulator/*.cpp)
else()
  set(emulator_sources csrc/emulator/absent/emulator_queue.cpp)
endif()
add_library(hipattn STATIC ${emulator_sources})
add_library(hipattn::hipattn ALIAS hipattn)
target_link_libraries(hipattn PUBLIC hipattn_host PRIVATE Threads::Threads ${CMAKE_DL_LIBS})

if(HIPATTN_WITH_GPU)
  file(GLOB runtime_sources CONFIGURE_DEPENDS csrc/hip/runtime/*.hip)
  if(HIPATTN_BACKEND STREQUAL cuda)
    file(GLOB hopper_sources CONFIGURE_DEPENDS csrc/hopper/*/*.hip csrc/hopper/*/*.cpp)
  endif()
  hipattn_add_device_library(hipattn_runtime ${runtime_sources} ${hopper_sources})

  file(GLOB_RECURSE kernel_sources CONFIGURE_DEPENDS csrc/hip/*.hip)
  list(REMOVE_ITEM kernel_sources ${runtime_sources})
  # Only the Python package reads the tuned choices that launch these.
  list(FILTER kernel_sources EXCLUDE REGEX "/hip/alternatives/[^/]*$")
  hipattn_add_device_library(hipattn_kernels ${kernel_sources})
  target_link_libraries(hipattn INTERFACE "$<BUILD_INTERFACE:hipattn_kernels;hipattn_runtime>")
else()
  target_sources(hipattn PRIVATE csrc/host/common/absent/gpu_queue.cpp)
endif()

include(cmake/Install.cmake)

if(HIPATTN_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
