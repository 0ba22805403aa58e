# Installs the library as a package for find_package(hipattn).

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/hipattn)
set(device_dir ${CMAKE_INSTALL_LIBDIR}/hipattn)
set(emulator_dir ${CMAKE_INSTALL_DATADIR}/hipattn/csrc)

install(TARGETS hipattn hipattn_host EXPORT hipattn INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(EXPORT hipattn NAMESPACE hipattn:: FILE hipattnTargets.cmake DESTINATION ${package_dir})
install(DIRECTORY ${HIPATTN_CSRC}/include/ TYPE INCLUDE)
# The emulator compiles kernels from these at run time.
foreach(header IN LISTS HIPATTN_EMULATOR_HEADERS)
  cmake_path(GET header PARENT_PATH folder)
  install(FILES ${HIPATTN_CSRC}/${header} DESTINATION ${emulator_dir}/${folder})
endforeach()

set(device_objects)
if(HIPATTN_WITH_GPU)
  # The library itself is an archive, so building it would not ask for them.
  add_dependencies(hipattn hipattn_kernels_compile hipattn_runtime_compile)
  get_target_property(kernel_objects hipattn_kernels_objects IMPORTED_OBJECTS)
  get_target_property(runtime_objects hipattn_runtime_objects IMPORTED_OBJECTS)
  foreach(object IN LISTS kernel_objects runtime_objects)
    file(RELATIVE_PATH name ${PROJECT_BINARY_DIR}/device/csrc ${object})
    string(REPLACE / - name ${name})
    install(FILES ${object} DESTINATION ${device_dir} RENAME ${name})
    list(APPEND device_objects ${name})
  endforeach()
endif()

configure_package_config_file(${CMAKE_CURRENT_LIST_DIR}/hipattnConfig.cmake.in package/hipattnConfig.cmake
                              INSTALL_DESTINATION ${package_dir} PATH_VARS device_dir emulator_dir)
write_basic_package_version_file(package/hipattnConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(DIRECTORY ${PROJECT_BINARY_DIR}/package/ DESTINATION ${package_dir})
