# Finds the GPU compiler, reads the recipe that setup.py also follows (build_support/recipe.py), and defines
# hipattn_add_device_library.
#
# Device files go to hipcc or nvcc by a custom command, as they do under setup.py. CMake's own HIP language
# refuses hipcc, and needs package files that not every SDK has.

if(HIPATTN_BACKEND STREQUAL "rocm")
  find_program(HIPATTN_HIPCC hipcc HINTS ENV ROCM_HOME ENV ROCM_PATH ENV HIP_PATH PATHS /opt/rocm PATH_SUFFIXES bin)
  if(NOT HIPATTN_HIPCC)
    message(FATAL_ERROR "There is no hipcc. Install ROCm, or set ROCM_HOME to where it is.")
  endif()
  # hipcc knows where its runtime and that library's own dependencies are.
  string(REPLACE <CMAKE_CXX_COMPILER> "\"${HIPATTN_HIPCC}\"" CMAKE_CXX_LINK_EXECUTABLE "${CMAKE_CXX_LINK_EXECUTABLE}")
  file(REAL_PATH ${HIPATTN_HIPCC} rocm_root)
  cmake_path(GET rocm_root PARENT_PATH rocm_root)
  cmake_path(GET rocm_root PARENT_PATH rocm_root)
  find_library(HIPATTN_DEVICE_RUNTIME amdhip64 HINTS ${rocm_root} PATH_SUFFIXES lib REQUIRED)
  set(HIPATTN_DEVICE_COMPILER ${CMAKE_CXX_COMPILER_LAUNCHER} ${HIPATTN_HIPCC} -Wall)
elseif(HIPATTN_BACKEND STREQUAL "cuda")
  find_package(CUDAToolkit REQUIRED)
  set(HIPATTN_DEVICE_COMPILER ${CUDAToolkit_NVCC_EXECUTABLE} -x cu)
  set(HIPATTN_DEVICE_RUNTIME CUDA::cudart_static)
endif()
string(COMPARE NOTEQUAL "${HIPATTN_BACKEND}" cpu HIPATTN_WITH_GPU)

string(TOLOWER ${CMAKE_SYSTEM_NAME} platform)
if(WIN32)
  set(platform win32)
endif()
find_program(HIPATTN_PYTHON NAMES python3 python py REQUIRED)
execute_process(
  COMMAND ${HIPATTN_PYTHON} -B -m build_support.for_cmake "${HIPATTN_BACKEND}" "${HIPATTN_TARGETS}" ${platform}
          "${HIPATTN_ROCWMMA_INCLUDE}" ${PROJECT_BINARY_DIR} ${HIPATTN_DEVICE_COMPILER}
  WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}
  ERROR_VARIABLE recipe_error
  RESULT_VARIABLE recipe_status)
if(NOT recipe_status EQUAL 0)
  message(FATAL_ERROR "${recipe_error}")
endif()
include(${PROJECT_BINARY_DIR}/recipe.cmake)
if(HIPATTN_WITH_GPU)
  message(STATUS "Targets with the rocWMMA path: ${HIPATTN_ROCWMMA_TARGETS}")
endif()

# The recipe is read again when it changes, and when a source file comes or goes.
file(GLOB recipe_inputs build_support/*.* csrc/include/hipattn/targets.h)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${recipe_inputs})
file(GLOB_RECURSE HIPATTN_DEVICE_HEADERS CONFIGURE_DEPENDS csrc/*.cpp csrc/*.hip csrc/*.h tests/cpp/*.h)
# The compilers' own dependency files miss the headers that only a device pass reads, so all of them count.
list(FILTER HIPATTN_DEVICE_HEADERS EXCLUDE REGEX "/csrc/(torch|emulator)/|[.](cpp|hip)$")

# Compiles .hip files into the library `name`. Kernels register themselves during static initialisation, so
# nothing refers to them and an archive would lose them. As link items, the objects reach the final link,
# even through a static library.
function(hipattn_add_device_library name)
  set(include_flags ${HIPATTN_INCLUDE_DIRS} ${CMAKE_CURRENT_SOURCE_DIR})
  list(TRANSFORM include_flags PREPEND -I)

  set(objects)
  foreach(source IN LISTS ARGN)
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
