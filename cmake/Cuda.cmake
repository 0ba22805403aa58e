# Finds nvcc and the CUDA runtime. nvcuda::wmma serves the rocWMMA path on every target.

find_package(CUDAToolkit REQUIRED)
set(HIPATTN_DEVICE_COMPILER ${CUDAToolkit_NVCC_EXECUTABLE})
set(HIPATTN_DEVICE_RUNTIME CUDA::cudart_static)
# In C++17, nvcc gives 0 to a field that a designated initialiser skips, whatever its default.
list(APPEND HIPATTN_DEVICE_FLAGS -std=c++20 -x cu --expt-relaxed-constexpr)
if(NOT WIN32)
  list(APPEND HIPATTN_DEVICE_FLAGS -Xcompiler=-fPIC)
endif()
set(HIPATTN_WITH_ROCWMMA 1)
set(HIPATTN_ROCWMMA_TARGETS ${HIPATTN_TARGETS})

foreach(target IN LISTS HIPATTN_TARGETS)
  if(NOT target MATCHES "^sm_([0-9]+)([+]PTX)?$" OR CMAKE_MATCH_1 LESS 80)
    message(FATAL_ERROR "HIPATTN_TARGETS holds '${target}', but takes sm_80 and newer, such as sm_80+PTX;sm_90")
  endif()
  set(sm ${CMAKE_MATCH_1})
  if(CMAKE_MATCH_2)
    list(APPEND HIPATTN_DEVICE_FLAGS -gencode=arch=compute_${sm},code=compute_${sm})
  endif()
  # Only sm_90a has Hopper's own instructions.
  if(sm EQUAL 90)
    set(sm 90a)
  endif()
  list(APPEND HIPATTN_DEVICE_FLAGS -gencode=arch=compute_${sm},code=sm_${sm})
endforeach()
