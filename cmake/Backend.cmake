# Sets up HIPATTN_BACKEND, writes the configuration header, and defines hipattn_add_device_library.
#
# Device files go to hipcc or nvcc by a custom command, as they do under setup.py. CMake's own HIP language
# refuses hipcc, and needs package files that not every SDK has.

string(REGEX MATCHALL "[^;, ]+" HIPATTN_TARGETS "${HIPATTN_TARGETS}")
set(HIPATTN_WITH_GPU 1)
set(HIPATTN_WITH_ROCWMMA 0)
set(HIPATTN_DEVICE_FLAGS -O3)

if(HIPATTN_BACKEND STREQUAL "cpu")
  if(HIPATTN_TARGETS)
    message(FATAL_ERROR "HIPATTN_TARGETS is set, so HIPATTN_BACKEND must be rocm or cuda, but it is cpu")
  endif()
  set(HIPATTN_WITH_GPU 0)
  set(HIPATTN_CPU_REASON "HIPATTN_BACKEND was cpu")
elseif(NOT HIPATTN_BACKEND MATCHES "^(rocm|cuda)$")
  message(FATAL_ERROR "HIPATTN_BACKEND must be cpu, rocm or cuda, but is '${HIPATTN_BACKEND}'")
elseif(NOT HIPATTN_TARGETS)
  message(FATAL_ERROR "Set HIPATTN_TARGETS to the GPUs to build for, such as gfx942;gfx1201 or sm_90")
elseif(HIPATTN_BACKEND STREQUAL "rocm")
  include(${CMAKE_CURRENT_LIST_DIR}/Rocm.cmake)
else()
  include(${CMAKE_CURRENT_LIST_DIR}/Cuda.cmake)
endif()

configure_file(${HIPATTN_CSRC}/config/hipattn_build_config.h.in generated/hipattn_build_config.h @ONLY)

# The compilers' own dependency files miss the headers that only a device pass reads, so list them all.
file(GLOB_RECURSE HIPATTN_DEVICE_HEADERS CONFIGURE_DEPENDS ${HIPATTN_CSRC}/*.h ${PROJECT_SOURCE_DIR}/tests/cpp/*.h)
list(FILTER HIPATTN_DEVICE_HEADERS EXCLUDE REGEX "/csrc/(torch|emulator)/")

# Compiles .hip files into the library `name`. Kernels register themselves during static initialisation, so
# nothing refers to them and an archive would lose them. As link items, the objects reach the final link,
# even through a static library.
function(hipattn_add_device_library name)
  set(sources ${ARGN})
  if(NOT HIPATTN_WITH_ROCWMMA)
    list(FILTER sources EXCLUDE REGEX "rocwmma[^/]*$")
  endif()
  set(include_flags ${HIPATTN_INCLUDE_DIRS} ${CMAKE_CURRENT_SOURCE_DIR})
  list(TRANSFORM include_flags PREPEND -I)

  set(objects)
  foreach(source IN LISTS sources)
    file(RELATIVE_PATH relative ${PROJECT_SOURCE_DIR} ${source})
    set(object ${PROJECT_BINARY_DIR}/device/${relative}${CMAKE_CXX_OUTPUT_EXTENSION})
    cmake_path(GET object PARENT_PATH object_dir)
    file(MAKE_DIRECTORY ${object_dir})
    add_custom_command(
      OUTPUT ${object}
      COMMAND ${HIPATTN_DEVICE_COMPILER} ${HIPATTN_DEVICE_FLAGS} ${include_flags} -c ${source} -o ${object}
      DEPENDS ${source} ${HIPATTN_DEVICE_HEADERS} ${PROJECT_BINARY_DIR}/generated/hipattn_build_config.h
      COMMENT "Building device object ${relative}"
      VERBATIM)
    list(APPEND objects ${object})
  endforeach()

  add_custom_target(${name}_compile DEPENDS ${objects})
  add_library(${name}_objects OBJECT IMPORTED GLOBAL)
  set_target_properties(${name}_objects PROPERTIES IMPORTED_OBJECTS "${objects}")
  add_library(${name} INTERFACE)
  add_dependencies(${name} ${name}_compile)
  target_link_libraries(${name} INTERFACE $<TARGET_OBJECTS:${name}_objects> hipattn_host ${HIPATTN_DEVICE_RUNTIME})
endfunction()
