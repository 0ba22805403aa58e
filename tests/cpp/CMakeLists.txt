# host/      plans, which need no device
# runtime/   the GPU queue, on a stand-in for HIP
# emulator/  the lane emulator itself
# kernels/   *.cpp: the same tests for every back end. *.hip: the kernels they launch, for GPU builds.
# support/   the harness

find_path(HIPATTN_DOCTEST_INCLUDE doctest/doctest.h DOC "A folder that holds doctest/doctest.h")
if(NOT HIPATTN_DOCTEST_INCLUDE)
  message(FATAL_ERROR "The tests need doctest: install it, or set HIPATTN_DOCTEST_INCLUDE to a folder that "
                      "holds doctest/doctest.h. HIPATTN_BUILD_TESTS=OFF builds the library alone.")
endif()

set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
# The tests are small, so compiling them takes longer than running them.
add_compile_options($<$<CONFIG:Release>:-O1>)

add_library(hipattn_test_support STATIC support/compare.cpp support/main.cpp support/values.cpp)
target_include_directories(hipattn_test_support PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_include_directories(hipattn_test_support SYSTEM PUBLIC ${HIPATTN_DOCTEST_INCLUDE})
target_link_libraries(hipattn_test_support PUBLIC hipattn_host)

add_library(hipattn_test_backend STATIC support/buffer.cpp)
target_link_libraries(hipattn_test_backend PUBLIC hipattn_test_support)

function(hipattn_add_test_program name folder)
  file(GLOB sources CONFIGURE_DEPENDS ${folder}/*.cpp)
  add_executable(${name} ${sources})
  target_link_libraries(${name} PRIVATE ${ARGN})
endfunction()

hipattn_add_test_program(hipattn_host_tests host hipattn_test_support)
file(GLOB hopper_plans CONFIGURE_DEPENDS ${HIPATTN_CSRC}/hopper/*/*.cpp)
target_sources(hipattn_host_tests PRIVATE ${hopper_plans})
add_test(NAME host COMMAND hipattn_host_tests)

hipattn_add_test_program(hipattn_runtime_tests runtime hipattn_test_support)
target_include_directories(hipattn_runtime_tests BEFORE PRIVATE runtime/stand_in)
add_test(NAME runtime COMMAND hipattn_runtime_tests)

if(HIPATTN_WITH_GPU)
  # Only the kernels that the tests launch, so that many targets compile in little time.
  file(GLOB test_kernel_sources CONFIGURE_DEPENDS kernels/*.hip)
  if(NOT HIPATTN_ROCWMMA_TARGETS)
    list(FILTER test_kernel_sources EXCLUDE REGEX "rocwmma[^/]*$")
  endif()
  hipattn_add_device_library(hipattn_test_kernels ${test_kernel_sources}
                             ${CMAKE_CURRENT_SOURCE_DIR}/support/gpu_backend.hip)
  hipattn_add_test_program(hipattn_device_tests kernels hipattn_test_backend hipattn_test_kernels
                           hipattn_runtime)
  add_test(NAME kernels COMMAND hipattn_device_tests)
  return()
endif()

# The example, built as on a system with no emulator.
add_executable(hipattn_without_emulator ${PROJECT_SOURCE_DIR}/examples/cpp/attention.cpp
                                        ${HIPATTN_CSRC}/emulator/absent/emulator_queue.cpp)
target_compile_definitions(hipattn_without_emulator PRIVATE EMULATOR_SOURCES="")
target_link_libraries(hipattn_without_emulator PRIVATE hipattn_host)
add_test(NAME without_emulator COMMAND hipattn_without_emulator)
set_tests_properties(without_emulator PROPERTIES PASS_REGULAR_EXPRESSION "no emulator: it needs Linux")

if(NOT HIPATTN_WITH_EMULATOR)
  return()
endif()

target_sources(hipattn_test_backend PRIVATE support/emulator_backend.cpp)
target_compile_definitions(hipattn_test_backend PRIVATE HIPATTN_PROJECT_DIR="${PROJECT_SOURCE_DIR}")
target_link_libraries(hipattn_test_backend PUBLIC hipattn)

hipattn_add_test_program(hipattn_emulator_tests emulator hipattn_test_backend)
add_test(NAME emulator COMMAND hipattn_emulator_tests)

hipattn_add_test_program(hipattn_kernel_tests kernels hipattn_test_backend)
foreach(target IN LISTS HIPATTN_EMULATED_TARGETS)
  add_test(NAME kernels.${target} COMMAND hipattn_kernel_tests)
  set_tests_properties(kernels.${target} PROPERTIES ENVIRONMENT HIPATTN_TEST_TARGET=${target})
endforeach()

add_test(NAME package
         COMMAND ${CMAKE_COMMAND} -DBUILD=${PROJECT_BINARY_DIR} -DEXAMPLE=${PROJECT_SOURCE_DIR}/examples/cpp
                 -DGENERATOR=${CMAKE_GENERATOR} -P ${CMAKE_CURRENT_SOURCE_DIR}/package_test.cmake)
