# Finds hipcc and the HIP runtime, and probes rocWMMA for each target.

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

set(HIPATTN_DEVICE_COMPILER ${CMAKE_CXX_COMPILER_LAUNCHER} ${HIPATTN_HIPCC})
if(NOT WIN32)
  list(APPEND HIPATTN_DEVICE_FLAGS -fPIC)
endif()
list(APPEND HIPATTN_DEVICE_FLAGS -std=c++17 -Wall)
if(HIPATTN_ROCWMMA_INCLUDE)
  if(NOT IS_DIRECTORY ${HIPATTN_ROCWMMA_INCLUDE}/rocwmma)
    message(FATAL_ERROR "HIPATTN_ROCWMMA_INCLUDE is '${HIPATTN_ROCWMMA_INCLUDE}', but must hold rocwmma/")
  endif()
  list(APPEND HIPATTN_DEVICE_FLAGS -isystem ${HIPATTN_ROCWMMA_INCLUDE})
endif()

set(probe_dir ${PROJECT_BINARY_DIR}/rocwmma_probe)
file(MAKE_DIRECTORY ${probe_dir})
foreach(target IN LISTS HIPATTN_TARGETS)
  if(NOT target MATCHES "^(gfx[0-9a-f]+)(:(xnack|sramecc)[+-])*$")
    message(FATAL_ERROR "HIPATTN_TARGETS holds '${target}', but takes names such as gfx942 or gfx90a:xnack-")
  endif()
  set(bare_target ${CMAKE_MATCH_1})
  execute_process(
    COMMAND ${HIPATTN_DEVICE_COMPILER} ${HIPATTN_DEVICE_FLAGS} --offload-arch=${target}
            -c ${HIPATTN_CSRC}/config/rocwmma_probe.hip -o probe.o
    WORKING_DIRECTORY ${probe_dir}
    OUTPUT_QUIET
    ERROR_FILE ${probe_dir}/${target}.log
    RESULT_VARIABLE probe_status)
  if(probe_status EQUAL 0)
    set(HIPATTN_WITH_ROCWMMA 1)
    list(APPEND HIPATTN_ROCWMMA_TARGETS ${target})
    string(APPEND HIPATTN_ROCWMMA_DEFINES "#define HIPATTN_ROCWMMA_${bare_target} 1\n")
  endif()
endforeach()
message(STATUS "Targets with the rocWMMA path: ${HIPATTN_ROCWMMA_TARGETS}")

list(TRANSFORM HIPATTN_TARGETS PREPEND --offload-arch= OUTPUT_VARIABLE target_flags)
list(APPEND HIPATTN_DEVICE_FLAGS ${target_flags})
