# The C++ library, which needs no torch, and its tests. setup.py builds the Python package, by the same recipe.
cmake_minimum_required(VERSION 3.21)
file(STRINGS python/hipattn/__init__.py version REGEX "^__version__ = ")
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

find_program(HIPATTN_CCACHE ccache)
if(HIPATTN_CCACHE AND NOT DEFINED CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${HIPATTN_CCACHE})
endif()

set(HIPATTN_CSRC ${PROJECT_SOURCE_DIR}/csrc)
set(HIPATTN_INCLUDE_DIRS ${HIPATTN_CSRC} ${HIPATTN_CSRC}/include ${PROJECT_BINARY_DIR}/generated)
include(cmake/Backend.cmake)
if(WIN32)
  set(CMAKE_CXX_STANDARD 20) # MSVC needs it, and MinGW stands in for MSVC in the tests.
endif()
if(MSVC)
  add_compile_options(${HIPATTN_MSVC_FLAGS})
else()
  # A row of a tile table may leave fields out.
  add_compile_options(-Wall -Wextra -Wno-missing-field-initializers $<$<BOOL:${HIPATTN_WARNINGS_AS_ERRORS}>:-Werror>)
endif()

# For this folder and the tests. A project that adds it sees only the public headers.
include_directories(${HIPATTN_INCLUDE_DIRS})

# Plans and launches.
add_library(hipattn_host STATIC ${HIPATTN_HOST_SOURCES})
target_include_directories(hipattn_host PUBLIC $<BUILD_INTERFACE:${HIPATTN_CSRC}/include>)
target_compile_features(hipattn_host PUBLIC cxx_std_17)

find_package(Threads REQUIRED)
add_library(hipattn STATIC ${HIPATTN_EMULATOR_SOURCES})
add_library(hipattn::hipattn ALIAS hipattn)
target_link_libraries(hipattn PUBLIC hipattn_host PRIVATE Threads::Threads ${CMAKE_DL_LIBS})

if(HIPATTN_WITH_GPU)
  hipattn_add_device_library(hipattn_runtime ${HIPATTN_RUNTIME_SOURCES})
  hipattn_add_device_library(hipattn_kernels ${HIPATTN_KERNEL_SOURCES})
  target_link_libraries(hipattn INTERFACE "$<BUILD_INTERFACE:hipattn_kernels;hipattn_runtime>")
else()
  target_sources(hipattn PRIVATE csrc/host/common/absent/gpu_queue.cpp)
endif()

include(cmake/Install.cmake)

if(HIPATTN_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
